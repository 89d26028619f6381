"""Builds the neutral graph from a functional or sequential model."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import keras
import tensorflow as tf

from ..graph import CaptureError, Footprint, Graph, Linear, Node, Reshape, Tensor, first_input
from ..outputs import OutputChoice, pick_scores
from .footprints import activation_footprint, footprint_of
from .hooks import Place
from .layers import functional_of
from .state import State


class Capture:
    """Runs the probes through each layer as it is added, to learn the shapes that Keras leaves open."""

    def __init__(
        self, model: Any, inputs: Sequence[Tensor], weight_names: Mapping[int, str], output: OutputChoice
    ) -> None:
        self._model, self._weight_names = model, weight_names
        self._nodes = [Node(first_input, (), tuple(x.shape[1:]), x.dtype.name) for x in inputs]
        self._values, self._inputs, self._count = list(inputs), len(inputs), inputs[0].shape[0]
        self._places = {Place(id(model), 0, n): n for n in range(len(inputs))}
        self._calls: Counter[int] = Counter()
        # Keras hangs a mask on its tensor, unseen by the model's graph. Here each is a node of its own.
        self._masks: dict[int, int] = {}
        functional = functional_of(model)
        if functional is None:
            raise CaptureError("it is a subclassed Keras model, whose layers form no graph")
        outputs = self._add_model(functional, range(len(inputs)))
        self._output = pick_scores(keras.tree.pack_sequence_as(functional._outputs_struct, outputs), output)

    def graph(self, names: Mapping[Place, str]) -> Graph:
        site_nodes = {names[place]: node for place, node in self._places.items() if place in names}
        return Graph(
            nodes=self._nodes,
            input_count=self._inputs,
            output=self._output,
            site_nodes=site_nodes,
        )

    def _add_model(self, functional: Any, inputs: Sequence[int]) -> list[int]:
        known = {id(tensor): node for tensor, node in zip(functional.inputs, inputs, strict=True)}
        for depth in sorted(functional._nodes_by_depth, reverse=True):
            for step in functional._nodes_by_depth[depth]:
                if step.operation and not step.is_input:
                    outputs = self._add_step(step, [known[id(tensor)] for tensor in step.input_tensors])
                    known.update(zip(map(id, step.outputs), outputs, strict=True))
        return [known[id(tensor)] for tensor in functional.outputs]

    def _add_step(self, step: Any, inputs: list[int]) -> list[int]:
        layer, inner = step.operation, functional_of(step.operation)
        declared = [] if inner is None else [(len(t.shape) - 1, t.dtype) for t in inner.inputs]
        if declared == [(len(self._nodes[n].shape), self._nodes[n].dtype) for n in inputs] and inner:
            results = self._add_model(inner, inputs)
            outputs = [self._add(first_input, [n], Reshape(), layer) for n in results]
            self._masks.update(
                {o: self._masks[n] for o, n in zip(outputs, results, strict=True) if n in self._masks}
            )
        else:
            outputs = [self._add_layer(step, inputs, output) for output in range(len(step.outputs))]
        call = self._calls[id(layer)]
        self._calls[id(layer)] += 1
        self._places.update({Place(id(layer), call, n): node for n, node in enumerate(outputs)})
        return outputs

    def _add_layer(self, step: Any, inputs: list[int], output: int) -> int:
        layer = step.operation
        given = keras.tree.flatten((step.arguments.args, step.arguments.kwargs))
        constants = [each for each in given if not isinstance(each, keras.KerasTensor)]
        shape = self._nodes[inputs[0]].shape if inputs else ()
        footprint = footprint_of(layer, constants, shape, self._weight_names)
        weights = frozenset(
            self._weight_names[id(w)] for w in getattr(layer, "weights", ()) if id(w) in self._weight_names
        )
        masked = [slot for slot, n in enumerate(inputs) if n in self._masks]
        with_masks = [*inputs, *(self._masks[inputs[slot]] for slot in masked)]
        full = partial(_call, step, layer, output, masked)
        types = {getattr(layer, name, "") for name in ("compute_dtype", "variable_dtype")} - {""}
        training = step.arguments.kwargs.get("training")
        direct = (
            footprint is not None
            and not training
            and len(types | {self._nodes[n].dtype for n in inputs}) == 1
        )

        def unmasked(own: Any) -> Callable[[Sequence[Tensor], int], Tensor]:
            return partial(_call_directly, step, own) if direct else partial(_call, step, own, output, [])

        if masked and (footprint is None or len(inputs) > 1 or layer._call_has_mask_arg):
            node = self._add(full, with_masks, None, layer, weights)
        elif isinstance(footprint, Linear) and layer.activation is not keras.activations.linear:
            # Only the part before a fused activation is linear, so the two become separate nodes.
            bare, activate = object.__new__(type(layer)), layer.activation
            vars(bare).update(vars(layer), activation=None)
            linear = self._add(unmasked(bare), inputs, footprint, layer, weights)
            node = self._add(lambda x, _: activate(x[0]), [linear], activation_footprint(activate), layer)
        elif direct and _is_image_batch_norm(layer, shape):
            node = self._add(partial(_batch_norm, layer), inputs, footprint, layer, weights)
        else:
            node = self._add(unmasked(layer), inputs, footprint, layer, weights)
        if masked or _mask_of(self._values[node]) is not None:
            mask = _mask_of(full([self._values[n] for n in with_masks], self._count))
            if passed_on := [n for n in with_masks if self._values[n] is mask]:
                self._masks[node] = passed_on[0]
            elif mask is not None:
                self._masks[node] = self._add(lambda x, n: _mask_of(full(x, n)), with_masks, None, layer)
        return node

    def _add(
        self,
        call: Callable[[Sequence[Tensor], int], Tensor],
        inputs: Sequence[int],
        footprint: Footprint,
        layer: Any,
        weights: frozenset[str] = frozenset(),
    ) -> int:
        if footprint is None:
            call = State(layer).preserving(call)
        value = call([self._values[n] for n in inputs], self._count)
        if not tf.is_tensor(value) or value.shape[:1] != [self._count]:
            raise CaptureError(f"the output of {layer.name!r} does not have one entry per sample")
        if isinstance(footprint, Reshape) and (
            len(inputs) != 1 or value.dtype != self._values[inputs[0]].dtype
        ):
            footprint = None
        self._nodes.append(
            Node(call, tuple(inputs), tuple(value.shape[1:]), value.dtype.name, footprint, weights)
        )
        self._values.append(value)
        return len(self._nodes) - 1


def _mask_of(tensor: Tensor) -> Tensor:
    return getattr(tensor, "_keras_mask", None)


def _call(
    step: Any, layer: Any, output: int, masked: Sequence[int], inputs: Sequence[Tensor], count: int
) -> Tensor:
    """After the layer's own inputs come the masks of those at the `masked` slots."""
    tensors = list(inputs[: len(step.input_tensors)])
    for slot, mask in zip(masked, inputs[len(tensors) :], strict=True):
        tensors[slot] = tf.identity(tensors[slot])
        tensors[slot]._keras_mask = mask
    args, kwargs = step.arguments.fill_in(dict(zip(map(id, step.input_tensors), tensors, strict=True)))
    return keras.tree.flatten(layer(*args, **kwargs))[output]


def _call_directly(step: Any, layer: Any, inputs: Sequence[Tensor], count: int) -> Tensor:
    """Skips the checks and casts of Layer.__call__, which take longer than the arithmetic on a patch."""
    args, kwargs = step.arguments.fill_in(dict(zip(map(id, step.input_tensors), inputs, strict=True)))
    return layer.call(*args, **kwargs)


def _is_image_batch_norm(layer: Any, shape: Sequence[int]) -> bool:
    usual = isinstance(layer, keras.layers.BatchNormalization) and layer.scale and layer.center
    return bool(usual and len(shape) == 3 and layer.axis in (-1, 3) and layer.compute_dtype == "float32")


def _batch_norm(layer: Any, inputs: Sequence[Tensor], count: int) -> Tensor:
    """One kernel, where the layer itself takes eight when it runs eagerly."""
    weights = (each.value for each in (layer.gamma, layer.beta, layer.moving_mean, layer.moving_variance))
    return tf.compat.v1.nn.fused_batch_norm(inputs[0], *weights, layer.epsilon, is_training=False)[0]
