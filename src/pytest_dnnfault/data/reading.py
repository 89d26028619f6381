"""Reads data in the forms that users have it in."""

from collections.abc import Generator, Iterable, Mapping
from contextlib import closing
from typing import Any

import numpy as np

from ..columns import Array
from ..loaded import is_instance
from .batch import Batch
from .conversion import to_numpy
from .samples import Samples
from .spool import Spool

_LABEL_KEYS = ("label", "labels")
_EMPTY = "The data is empty: give at least one sample."


def read_samples(inputs: Any, labels: Any = None, model: Any = None) -> Samples:
    """Read a data set.

    Args:
        inputs: An array or tensor, a tuple or dict of them, a torch Dataset or DataLoader, or a `tf.data` set.
        labels: They take the place of any that the data set has.
        model: Tells whether the elements of a `tf.data` set are single samples or batches.
    """
    given = None if labels is None else to_numpy(labels)
    if isinstance(inputs, Samples):
        return inputs if given is None else inputs.with_labels(given)
    stream = _stream_of(inputs, model, ordered=given is not None)
    if stream is not None:
        with closing(stream):
            return _spooled(stream, given)
    # Keras users give several inputs as a list, which would otherwise be a list of samples.
    if isinstance(inputs, list) and len(inputs) > 1 and len(inputs) == _declared_input_count(model):
        inputs = tuple(inputs)
    batch = batch_of(inputs)
    if not len(batch):
        raise ValueError(_EMPTY)
    return Samples(batch, given)


def _declared_input_count(model: Any) -> int:
    return len(getattr(model, "inputs", None) or ())


def batch_of(inputs: Any) -> Batch:
    """From an array or tensor, or a tuple or dict of them."""
    keys = None
    values: Iterable[Any] = [inputs]
    if isinstance(inputs, Mapping):
        keys = tuple(inputs)
        values = inputs.values()
    elif isinstance(inputs, tuple):
        values = inputs
    arrays = tuple(map(to_numpy, values))
    if not arrays or any(array.ndim == 0 or array.dtype.kind in "OSU" for array in arrays):
        raise TypeError(
            "inputs must be numbers with one row per sample: an array or tensor, a tuple or dict of them, "
            f"a Dataset or a DataLoader. Got {type(inputs).__name__}."
        )
    if len({len(array) for array in arrays}) > 1:
        raise ValueError(f"The model's inputs differ in length: {[len(array) for array in arrays]}.")
    return Batch(arrays, keys)


def _stream_of(inputs: Any, model: Any, ordered: bool) -> Generator[Any] | None:
    """Each of these modules imports its framework, which the data shows to be loaded already."""
    if any(is_instance(inputs, "torch.utils.data", name) for name in ("Dataset", "DataLoader")):
        from . import torch_loaders

        return torch_loaders.batches(inputs, ordered)
    if type(inputs).__module__.startswith("tensorflow.python.data"):
        from . import tf_datasets

        return tf_datasets.batches(inputs, model, ordered)
    return None


def _spooled(stream: Iterable[Any], given_labels: Array | None) -> Samples:
    spool = None
    own_labels = []
    for element in stream:
        batch, labels = _split(element)
        if spool is None:
            spool = Spool(batch)
        spool.append(batch)
        if labels is not None:
            own_labels.append(to_numpy(labels))
    if not spool:
        raise ValueError(_EMPTY)
    if given_labels is None and own_labels:
        return Samples(spool, np.concatenate(own_labels))
    return Samples(spool, given_labels)


def _split(element: Any) -> tuple[Batch, Any]:
    """One element of a stream as its inputs, and its labels if it has any."""
    if isinstance(element, Mapping):
        inputs = {key: value for key, value in element.items() if key not in _LABEL_KEYS}
        labels = next((element[key] for key in _LABEL_KEYS if key in element), None)
        return batch_of(inputs), labels
    if not isinstance(element, tuple | list):
        return batch_of(element), None
    parts = list(element)
    labels = None
    if len(parts) > 1:
        labels = parts.pop()
    # Several inputs come as (a, b, labels) or as ((a, b), labels).
    given = parts[0] if len(parts) == 1 else parts
    if isinstance(given, list):
        given = tuple(given)
    return batch_of(given), labels
