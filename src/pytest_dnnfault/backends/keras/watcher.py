"""Records the data that a Keras script trains and evaluates on.

Keras runs its loops as compiled graphs, so the features come from one pass of the final model.
"""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from ...columns import Array
from ...data.conversion import to_numpy
from ...data.reading import read_samples
from ...data.samples import Batch, Samples
from ...data.tf_datasets import in_order, is_shuffled
from ...loaded import is_instance
from ..recorded import (
    MOST_INPUT_BYTES,
    TOO_LARGE,
    Draw,
    Entry,
    Inputs,
    Labels,
    LossCall,
    Meaning,
    Missing,
    Pass,
    Results,
    are_equal,
    byte_count,
)
from ..recording import Recording
from .hooks import wrapping
from .layers import named_layers
from .learning import KerasLearner

_BATCH = 512
_TRAINING_METHODS = ("fit", "train_on_batch")
_METHODS = (*_TRAINING_METHODS, "evaluate", "predict")
_CLASS_LOSSES = ("categorical_crossentropy", "sparse_categorical_crossentropy")
_BINARY_LOSSES = ("binary_crossentropy", "binary_focal_crossentropy")
_REGRESSION_LOSSES = ("mean_squared_error", "mean_absolute_error", "huber", "log_cosh")
_LOSSES = (*_CLASS_LOSSES, *_BINARY_LOSSES)
_UNREAD = Missing("a data set is read only when the script has ended")
_MORE_ARGUMENTS = Missing("the model is called with other arguments beside its inputs and `training`")
_CHANGED_IN_GRAPH = Missing("a tf.function does not hand its first argument to the model as it is")


@dataclass(frozen=True)
class _Call:
    """An entry's payload.

    Attributes:
        given: The script's own inputs. Holding them keeps their id, which is the call's identity, from being reused.
        inputs: What to read at the end: a copy of arrays, or else `given`.
        doubt: Why the model may have got something else.
    """

    given: Any
    inputs: Any
    doubt: Missing | None


class KerasWatcher:
    names = frozenset({*_METHODS, *_LOSSES})

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._learner: KerasLearner | None = None
        # For the function of each compiled step: did its latest trace give the model the step's first argument?
        self._hands_on: dict[Any, bool] = {}
        # Of the script's latest call of a model, if it has one score for each sample.
        self._only_output: Any = None

    def watched(self, location: int, function: Any) -> Callable[..., Any] | None:
        if not tf.executing_eagerly():
            return None
        name = getattr(function, "__name__", "")
        if name in _METHODS and isinstance(getattr(function, "__self__", None), keras.Model):
            return partial(self._method, location, function)
        if isinstance(function, keras.Model):
            return partial(self._model, location, function)
        if name in _BINARY_LOSSES:
            return partial(self._binary_loss, function)
        if isinstance(function, keras.losses.Loss) or name in _CLASS_LOSSES:
            return partial(self._loss, function)
        if isinstance(function, type) and issubclass(function, keras.Model):
            return partial(self._built, function)
        if isinstance(function, tf.types.experimental.PolymorphicFunction):
            return partial(self._step, location, function)
        return None

    def _run(self, function: Any, args: Any, kwargs: Any) -> Any:
        self._recording.paused = True
        try:
            return function(*args, **kwargs)
        finally:
            self._recording.paused = False

    def _built(self, kind: type, *args: Any, **kwargs: Any) -> Any:
        self._recording.model = self._run(kind, args, kwargs)
        return self._recording.model

    def _method(self, location: int, method: Any, *args: Any, **kwargs: Any) -> Any:
        result = self._run(method, args, kwargs)
        recording = self._recording
        recording.model = method.__self__
        if (takes := _taken_by(getattr(recording.model, "loss", None), {})) is not None:
            recording.offer_loss(LossCall(takes))
        name = method.__name__
        given = inspect.signature(method).bind(*args, **kwargs).arguments
        if name == "fit":
            self._add_fit(location, given)
            recording.loss = result.history["loss"][-1]
            return result
        training = name in _TRAINING_METHODS
        self._add(location, training, given.get("x"), given.get("y"), whole=not training)
        if training or (name == "evaluate" and recording.training is None):
            recording.loss = result["loss"] if isinstance(result, dict) else keras.tree.flatten(result)[0]
        return result

    def _add_fit(self, location: int, given: dict[str, Any]) -> None:
        inputs = given.get("x")
        labels = given.get("y")
        held_out = given.get("validation_data")
        share = given.get("validation_split")
        if held_out is None and share:
            cut = int(len(given["y"]) * (1 - share))
            for training, rows in ((True, slice(cut)), (False, slice(cut, None))):
                self._recording.draws[location] = Draw(rows)
                self._add(location, training, _taken(inputs, rows), _taken(labels, rows), whole=True)
            return
        self._add(location, True, inputs, labels, whole=True)
        if isinstance(held_out, tuple | list):
            self._add(location, False, held_out[0], held_out[1], whole=True)
        elif held_out is not None:
            self._add(location, False, held_out, None, whole=True)

    def _model(self, location: int, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(keras.tree.flatten(inputs)[0], keras.KerasTensor):
            self._recording.model = model
            has_more = any(each is not None for each in [*args, *(kwargs | {"training": None}).values()])
            doubt = _MORE_ARGUMENTS if has_more else None
            self._add(location, bool(kwargs.get("training")), inputs, None, doubt=doubt)
        output = self._run(model, (inputs, *args), kwargs)
        scores = keras.tree.flatten(output)[0]
        has_one = tf.is_tensor(scores) and hasattr(scores, "numpy") and tuple(scores.shape[1:]) in ((), (1,))
        self._only_output = scores if has_one else None
        return output

    def _loss(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        recording = self._recording
        recording.offer_labels(args[0] if args else kwargs.get("y_true"))
        if self._only_output is not None:
            arguments = inspect.signature(function).bind(*args, **kwargs).arguments
            if (takes := _taken_by(function, arguments)) is not None:
                _, given, *_ = arguments.values()
                recording.offer_loss(LossCall(takes, given, self._only_output))
        loss = function(*args, **kwargs)
        if recording.training is None or recording.latest_pass is recording.training:
            recording.loss = loss
        return loss

    def _binary_loss(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """On a model with several scores it is an auxiliary loss, whose targets are no labels."""
        if self._only_output is None:
            return function(*args, **kwargs)
        return self._loss(function, *args, **kwargs)

    def _step(self, location: int, function: Any, *args: Any, **kwargs: Any) -> Any:
        """A compiled step on (inputs, labels). It trains if it moves the model's weights."""
        model = self._recording.model
        data = [each for each in args if hasattr(each, "shape")]
        if model is None or len(data) != 2:
            return self._run(function, args, kwargs)
        before = model.trainable_weights[-1].numpy() if model.built else None
        with wrapping([model], partial(self._traced, function)):
            result = self._run(function, args, kwargs)
        trains = before is None or not np.array_equal(before, model.trainable_weights[-1].numpy())
        doubt = None if self._hands_on.get(function.python_function) else _CHANGED_IN_GRAPH
        self._add(location, trains, data[0], data[1], doubt=doubt)
        if trains and getattr(result, "shape", None) == ():
            self._recording.loss = result
        return result

    def _traced(self, step: Any, model: Any, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._hands_on[step.python_function] = bool(args) and _is_first_argument(args[0])
        return call(*args, **kwargs)

    def _add(
        self,
        location: int,
        training: bool,
        given: Any,
        labels: Any,
        whole: bool = False,
        doubt: Missing | None = None,
    ) -> None:
        kept = self._kept(given)
        call = _Call(given, _structure(kept) if isinstance(kept, Batch) else given, doubt)
        shape = getattr(keras.tree.flatten(given)[0], "shape", (1,))
        entry = Entry(call, shape[0], kept, None if labels is None else Labels.copied(labels))
        self._recording.add(location, training, entry, id(given), whole)

    def _kept(self, given: Any) -> Inputs:
        """Even where the pass keeps no inputs, since the features are worked out from them."""
        batch = _as_batch(given)
        if batch is None:
            return _UNREAD
        earlier = self._recording.earlier_inputs(id(given))
        if earlier is not None and are_equal(earlier, batch):
            return earlier
        if byte_count(batch) > MOST_INPUT_BYTES:
            return TOO_LARGE
        return Batch(tuple(array.copy() for array in batch.arrays), batch.keys)

    def results(self, recorded: Pass) -> Results:
        model = self._recording.model
        observed: list[tuple[Array, Array]] = []
        labels = []
        inputs: list[Inputs] = []
        ordered = None
        for entry in recorded.entries.values():
            samples, ordered = _read(entry.payload.inputs, model)
            self._learner = self._learner or KerasLearner(model, samples.take([0]))
            observed += map(self._learner.observe, samples.batches(_BATCH))
            labels.append(entry.labels or (None if samples.labels is None else Labels(samples.labels)))
            inputs += _inputs_of(entry, samples)
        features, scores = map(np.concatenate, zip(*observed, strict=True))
        head_outputs = _head_outputs(model, features) if scores.shape[1] == 1 else None
        return Results(features, scores, labels, inputs, ordered, head_outputs)

    def weights(self) -> dict[str, Array]:
        return {variable.path: variable.numpy() for variable in self._recording.model.weights}


def _taken_by(loss: Any, arguments: Mapping[str, Any]) -> Meaning | None:
    """What a loss takes from a model with one output. It is in any form that `compile` accepts."""
    loss = next(iter(keras.tree.flatten(loss)), None)
    if isinstance(loss, str):
        loss = keras.losses.get(loss)
    # A loss object wraps a function.
    name = getattr(getattr(loss, "fn", loss), "__name__", None)
    if name in _BINARY_LOSSES:
        from_logits = arguments.get("from_logits", getattr(loss, "from_logits", False))
        return Meaning.LOGIT if from_logits else Meaning.PROBABILITY
    return Meaning.QUANTITY if name in _REGRESSION_LOSSES else None


def _head_outputs(model: Any, features: Array) -> Array | None:
    """Worked out from the weights, since a dense layer applies its activation itself."""
    for layer in reversed(named_layers(model).values()):
        if (
            isinstance(layer, keras.layers.Dense)
            and layer.built
            and layer.kernel.shape == (features.shape[1], 1)
        ):
            bias = to_numpy(layer.bias) if layer.use_bias else 0
            return np.asarray(features.astype(float) @ to_numpy(layer.kernel) + bias)
    return None


def _as_batch(inputs: Any) -> Batch | None:
    """Of an array, or of a list or dict of them. It may share their memory."""
    keys = tuple(inputs) if isinstance(inputs, Mapping) else None
    parts = list(inputs.values()) if keys else inputs
    if not isinstance(parts, list | tuple):
        parts = [inputs]
    if not all(hasattr(each, "__array__") and not isinstance(each, tf.RaggedTensor) for each in parts):
        return None
    return Batch(tuple(map(to_numpy, parts)), keys)


def _structure(batch: Batch) -> Any:
    return dict(zip(batch.keys, batch.arrays, strict=True)) if batch.keys else batch.arrays


def _is_first_argument(tensor: Any) -> bool:
    """Of the graph that is being traced. Keras itself casts inputs to the model's type of float."""
    if not tf.is_symbolic_tensor(tensor):
        return False
    while tensor.op.type == "Identity" or (tensor.op.type == "Cast" and tensor.dtype.is_floating):
        tensor = tensor.op.inputs[0]
    arguments = (each for each in tensor.graph.get_operations() if each.type == "Placeholder")
    return tensor.op is next(arguments, None)


def _inputs_of(entry: Entry, samples: Samples) -> list[Inputs]:
    if entry.payload.doubt is not None:
        return [entry.payload.doubt]
    if entry.inputs is TOO_LARGE or byte_count(samples.take([0])) * len(samples) > MOST_INPUT_BYTES:
        return [TOO_LARGE]
    return [samples.inputs] if isinstance(samples.inputs, Batch) else list(samples.batches(_BATCH))


def _taken(arrays: Any, rows: slice) -> Any:
    return keras.tree.map_structure(lambda array: array[rows], arrays)


def _read(inputs: Any, model: Any) -> tuple[Samples, bool | None]:
    """The samples, and for a data set whether they are all of it, in its own order."""
    if isinstance(inputs, tf.data.Dataset) and inputs.cardinality() != tf.data.INFINITE_CARDINALITY:
        try:
            ordered = not is_shuffled(in_order(inputs))
        except ValueError:
            # The script ran on it, so it is read as it comes. A variant hides its stages.
            singles = inputs.unbatch()
            variant = tf.data.experimental.to_variant(singles)
            opaque = tf.data.experimental.from_variant(variant, singles.element_spec)
            return read_samples(opaque, None, model), False
        return read_samples(inputs, None, model), ordered
    samples = read_samples(tuple(inputs) if isinstance(inputs, list) else inputs, None, model)
    if is_instance(inputs, "torch.utils.data", "DataLoader"):
        return samples, hasattr(inputs.dataset, "__len__") and len(samples) == len(inputs.dataset)
    return samples, None
