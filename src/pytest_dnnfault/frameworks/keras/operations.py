"""Records the TensorFlow operations of one ordinary, eager call of a model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import keras
import tensorflow as tf
from tensorflow.python.framework import op_callbacks

from ..graph import Tensor
from ..outputs import OutputChoice, pick_scores
from .hooks import Place, watching, wrapping

_FUNCTION_PREFIX = "__inference_"


@dataclass(frozen=True)
class Operation:
    """One operation as it ran. `layer` is the innermost named layer that was running, or the model."""

    kind: str
    inputs: Sequence[Tensor]
    attributes: Any
    outputs: Sequence[Tensor]
    layer: Any

    @property
    def is_function(self) -> bool:
        """Whether this runs a whole traced graph, whose own operations are not recorded."""
        return self.kind.startswith(_FUNCTION_PREFIX) or self.kind.endswith("PartitionedCall")


@dataclass
class Run:
    """One call of a model. It holds every tensor, so their ids stay distinct while it lives.

    `places` has the layers' outputs in running order. `passed_on` are those that a layer was given.
    """

    inputs: list[Tensor]
    operations: list[Operation] = field(default_factory=list)
    places: dict[Place, Tensor] = field(default_factory=dict)
    passed_on: set[Place] = field(default_factory=set)
    scores: Tensor = None


def record(
    model: Any, layers: Mapping[str, Any], inputs: Any, output: OutputChoice, normalizations: Sequence[Any]
) -> Run:
    """Call the model. The `normalizations` first derive their statistics, so the run shows from what."""
    run = Run(keras.tree.flatten(inputs))
    running = [model]

    def note_operation(kind: Any, given: Any, attributes: Any, results: Any, *_: Any, **__: Any) -> None:
        # A function that is being traced reports its operations too.
        if tf.executing_eagerly():
            name = tf.compat.as_str(kind)
            made = [each for each in results or () if each is not None]
            run.operations.append(Operation(name, given, attributes, made, running[-1]))

    def note_layer(layer: Any, method: Any, /, *args: Any, **kwargs: Any) -> Any:
        running.append(layer)
        try:
            return method(*args, **kwargs)
        finally:
            running.pop()

    def note_place(place: Place, tensor: Tensor, given: list[Tensor]) -> Tensor:
        if tf.executing_eagerly():
            run.places[place] = tensor
            if any(tensor is each for each in given):
                run.passed_on.add(place)
        return tensor

    with wrapping(layers.values(), note_layer), watching(model, layers.values(), note_place):
        op_callbacks.add_op_callback(note_operation)
        try:
            for layer in normalizations:
                layer.finalize_state()
            run.scores = pick_scores(model(inputs, training=False), output)
        finally:
            op_callbacks.remove_op_callback(note_operation)
    return run
