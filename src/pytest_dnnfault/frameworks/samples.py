"""Users' data in any accepted form, as NumPy batches that can be read in any order."""

import tempfile
import threading
import weakref
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import is_instance, part

_LABEL_KEYS = ("label", "labels")


@dataclass(frozen=True)
class Batch:
    """One array per model input. `keys` holds their names when they are passed by name."""

    arrays: tuple[NDArray[Any], ...]
    keys: tuple[str, ...] | None = None

    def __len__(self) -> int:
        return len(self.arrays[0])

    def __getitem__(self, rows: Any) -> "Batch":
        return Batch(tuple(array[rows] for array in self.arrays), self.keys)


class _Spool:
    """Batches of a stream, kept in a temporary file so that memory does not grow with their number."""

    def __init__(self, first: Batch) -> None:
        self._keys = first.keys
        self._record = np.dtype([(f"input{i}", a.dtype, a.shape[1:]) for i, a in enumerate(first.arrays)])
        self._fields = self._record.names or ()
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._lock = threading.Lock()
        self._count = 0

    def append(self, batch: Batch) -> None:
        records = np.empty(len(batch), self._record)
        for name, array in zip(self._fields, batch.arrays, strict=True):
            if array.shape != records[name].shape:
                raise ValueError(
                    f"Samples differ in shape: {records[name].shape[1:]} and {array.shape[1:]}. "
                    "Resize or pad them all to one shape."
                )
            records[name] = array
        self._file.write(records.tobytes())
        self._count += len(batch)

    def __len__(self) -> int:
        return self._count

    def __reduce__(self) -> tuple[Any, ...]:
        """Workers get the samples themselves, since the file is private to this process."""
        return Batch, (self[np.arange(len(self))].arrays, self._keys)

    def __getitem__(self, rows: NDArray[Any]) -> Batch:
        records = np.empty(len(rows), self._record)
        with self._lock:
            for target, row in zip(records.view(np.uint8).reshape(len(rows), -1), rows, strict=True):
                self._file.seek(int(row) * self._record.itemsize)
                self._file.readinto(target.data)
        return Batch(tuple(records[name].copy() for name in self._fields), self._keys)


@dataclass(frozen=True, eq=False)
class Samples:
    """A data set. Arrays stay the user's own, so an edit to them shows here."""

    _store: Batch | _Spool
    _given_labels: NDArray[Any] | None

    @property
    def labels(self) -> NDArray[np.int64] | None:
        """A copy, as class numbers."""
        return None if self._given_labels is None else class_numbers(self._given_labels, len(self))

    @property
    def is_private(self) -> bool:
        """Whether the inputs are a copy, which nobody can edit."""
        return isinstance(self._store, _Spool)

    def evenly_spaced(self, most: int) -> NDArray[np.int64]:
        """The numbers of at most so many samples."""
        return np.arange(0, len(self), -(-len(self) // most))

    def views(self, size: int) -> Iterator[Batch]:
        """Batches that are only to be read."""
        if isinstance(self._store, _Spool):
            return self.batches(size)
        store = self._store
        return (store[start : start + size] for start in range(0, len(self), size))

    def __len__(self) -> int:
        return len(self._store)

    def take(self, rows: Sequence[int] | NDArray[Any]) -> Batch:
        """A copy of the given samples."""
        return self._store[np.asarray(rows, dtype=np.int64)]

    def batches(self, size: int) -> Iterator[Batch]:
        for start in range(0, len(self), size):
            yield self.take(range(start, min(start + size, len(self))))


def read_samples(inputs: Any, labels: Any = None, model: Any = None) -> Samples:
    """Read arrays, tensors, a tuple or dict of them, a torch Dataset or DataLoader, or `tf.data`.

    `model` tells whether the elements of a `tf.data` set are single samples or batches.
    """
    store: Batch | _Spool
    if isinstance(inputs, Samples):
        store, found = inputs._store, inputs._given_labels
    elif (stream := _stream_of(inputs, model, ordered=labels is not None)) is not None:
        with closing(stream):
            store, found = _read_stream(stream, labelled_apart=labels is not None)
    elif isinstance(inputs, list) and len(inputs) == len(getattr(model, "inputs", None) or ()) > 1:
        # Keras users give several inputs as a list, which would otherwise be a list of samples.
        store, found = batch_of(tuple(inputs)), None
    else:
        store, found = batch_of(inputs), None
    if len(store) == 0:
        raise ValueError("The data is empty: give at least one sample.")
    labels = found if labels is None else labels
    if labels is None:
        return Samples(store, None)
    given = to_numpy(labels)
    numbers = class_numbers(given, len(store))
    # One-hot rows are not worth reading again at every use.
    return Samples(store, given if given.size == len(store) else numbers)


def to_numpy(value: Any) -> NDArray[Any]:
    if is_instance(value, "torch", "Tensor"):
        value = part("torch", "data").to_numpy(value)
    return np.asarray(value)


def _stream_of(inputs: Any, model: Any, ordered: bool) -> Generator[Any] | None:
    if is_instance(inputs, "torch.utils.data", "Dataset") or is_instance(
        inputs, "torch.utils.data", "DataLoader"
    ):
        framework = "torch"
    elif type(inputs).__module__.startswith("tensorflow.python.data"):
        framework = "keras"
    else:
        return None
    stream: Generator[Any] = part(framework, "data").batches(inputs, model, ordered)
    return stream


def batch_of(inputs: Any) -> Batch:
    keys = tuple(inputs) if isinstance(inputs, Mapping) else None
    values = inputs.values() if keys is not None else inputs if isinstance(inputs, tuple) else [inputs]
    arrays = tuple(to_numpy(value) for value in values)
    if not arrays or any(array.ndim == 0 or array.dtype.kind in "OSU" for array in arrays):
        raise TypeError(
            "inputs must be numbers with one row per sample: an array or tensor, a tuple or dict of them, "
            f"a Dataset or a DataLoader. Got {type(inputs).__name__}."
        )
    if len({len(array) for array in arrays}) > 1:
        raise ValueError(f"The model's inputs differ in length: {[len(array) for array in arrays]}.")
    return Batch(arrays, keys)


def _read_stream(stream: Iterable[Any], labelled_apart: bool) -> tuple[Batch | _Spool, Any]:
    spool, labels = None, []
    for element in stream:
        if isinstance(element, Mapping):
            labels += [to_numpy(element[key]) for key in _LABEL_KEYS if key in element][:1]
            element = {key: value for key, value in element.items() if key not in _LABEL_KEYS}
        elif isinstance(element, tuple | list):
            if len(element) > 1:
                labels.append(to_numpy(element[-1]))
                element = element[:-1]
            element = element[0] if len(element) == 1 else element
        batch = batch_of(tuple(element) if isinstance(element, list) else element)
        spool = _Spool(batch) if spool is None else spool
        spool.append(batch)
    if spool is None:
        return Batch((np.empty(0),)), None
    return spool, np.concatenate(labels) if labels and not labelled_apart else None


def class_numbers(labels: NDArray[Any], count: int) -> NDArray[np.int64]:
    if labels.ndim == 0 or len(labels) != count:
        given = len(labels) if labels.ndim else 1
        raise ValueError(f"There are {count} samples but {given} labels: give one label per sample.")
    if labels.dtype.kind not in "biuf":
        raise TypeError("labels must be class numbers or one-hot rows. Give the names as class_names.")
    rows = labels.reshape(count, -1)
    if rows.shape[1] > 1:
        if not np.allclose(rows.sum(1), 1, atol=1e-2):
            raise ValueError(f"labels of shape {labels.shape} must be one-hot: each row must add up to 1.")
        return np.asarray(rows.argmax(1), np.int64)
    wrong = rows[~np.isfinite(rows) | (rows < 0) | (rows != np.floor(rows.astype(float)))]
    if len(wrong):
        raise ValueError(f"labels must be class numbers from 0, but one is {wrong[0]}.")
    return rows[:, 0].astype(np.int64)
