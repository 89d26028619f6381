"""An ONNX model that faults can be put into."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from os import PathLike, fspath
from typing import Any

import numpy as np
import onnx

from ...columns import Array, Ints
from ...data.conversion import batch_of
from ...data.samples import Batch
from ...digests import digest
from ...errors import listing
from ..protocol import Tamper
from .loading import read_model
from .network import Network, Operation
from .rebatching import for_one_sample
from .runtime import Runtime, Value

# A protocol buffer holds less than 2 GiB, so no session can be made of a larger model in one piece.
_LARGEST_WHOLE_BYTES = 2 * 1000**3


@dataclass(frozen=True)
class Input:
    """As the file declares it. A size that is free has a name, or is None."""

    name: str
    dtype: str
    shape: tuple[int | str | None, ...]


class OnnxModel:
    """An ONNX model, as `subject.model` has it. Each sample runs by itself, whatever batch the file declares.

    Call it on arrays, by position or by name, or use `run` as on an `onnxruntime.InferenceSession`.

    Args:
        source: The path of an `.onnx` file, or an `onnx.ModelProto`. It is read once.
        libraries: The paths of shared libraries with the custom operators that it uses. Their code is run.
    """

    def __init__(self, source: Any, *, libraries: Sequence[str | PathLike[str]] = ()) -> None:
        self.libraries = [fspath(each) for each in libraries]
        self._proto = read_model(source)
        self.opsets = {each.domain: each.version for each in self._proto.opset_import}
        self._runtime = Runtime(
            self.opsets, self._proto.ir_version, self.libraries, list(self._proto.functions)
        )
        try:
            self.network = Network(self._proto, self._runtime)
            self._whole = self._whole_session()
        except Exception as error:
            raise ValueError(
                f"ONNX Runtime cannot load the model: {error} If it uses custom operators, give "
                "pytest_dnnfault.onnx.OnnxModel(path, libraries=[...]). If not, it may be damaged."
            ) from error
        self.inputs = [_input(each) for each in self._proto.graph.input if each.name in self.network.inputs]
        self._tampers: Mapping[str, Tamper] = {}
        self._edits: list[tuple[str, Ints, bytes]] = []
        self._operations = self.network.needed_for(self.network.outputs)
        self.value_sized = self.network.sized_by_values(self._operations)
        self._batch_size = _fixed_batch_size(self.inputs)
        self._plans: dict[tuple[tuple[int, ...], ...], tuple[Sequence[Operation], int]] = {}

    def __repr__(self) -> str:
        return f"<OnnxModel: {listing(self.network.inputs)} to {listing(self.network.outputs)}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """Sessions cannot travel, so a worker makes its own."""
        return _rebuilt, (self._proto, self.libraries)

    def to_proto(self) -> onnx.ModelProto:
        """A copy of the model as it was read, for `onnx.save`."""
        proto = onnx.ModelProto()
        proto.CopyFrom(self._proto)
        return proto

    def _whole_session(self) -> Any:
        """None where the model always runs node by node."""
        stored = self.network.stored.values()
        if sum(each.nbytes for each in stored) > _LARGEST_WHOLE_BYTES:
            return None
        session = self._runtime.session(self._proto)
        # On a CPU, a session keeps float32 between the operations of a float16 model. A device would not.
        return None if any(each.dtype == np.float16 for each in stored) else session

    @cached_property
    def structure(self) -> str:
        """A digest of all but the values of the weights."""
        nodes = [each.node.SerializeToString(deterministic=True) for each in self.network.operations]
        packed = [each.SerializeToString() for each in self.network.packed.values()]
        functions = [each.SerializeToString(deterministic=True) for each in self._proto.functions]
        return digest(nodes, packed, functions, self.opsets, self.inputs, self.network.outputs)

    def __call__(self, *inputs: Any, **named: Any) -> Any:
        """The one output, or a dict of several."""
        if inputs and named:
            raise TypeError("Give the model's inputs by position or by name, not both.")
        return self.returned(batch_of(named or inputs))

    def run(self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any]) -> list[Any]:
        """The named outputs, or all.

        Args:
            output_names: Those of the outputs to give.
            input_feed: The inputs by name.
        """
        outputs = self._outputs(batch_of(input_feed))
        return [outputs[name] for name in output_names or outputs]

    def returned(self, batch: Batch) -> Any:
        outputs = self._outputs(batch)
        return next(iter(outputs.values())) if len(outputs) == 1 else outputs

    def _outputs(self, batch: Batch) -> dict[str, Value]:
        singles = [self._of_one(self.feed_of(batch[[row]])) for row in range(len(batch))]
        if len(singles) == 1:
            return singles[0]
        return {name: _together([each[name] for each in singles]) for name in self.network.outputs}

    def _of_one(self, feed: Mapping[str, Array]) -> dict[str, Value]:
        names = self.network.outputs
        if self.holds_faults or self._whole is None:
            return self.computed(feed, names)
        copies = {name: values.repeat(self._batch_size, 0) for name, values in feed.items()}
        results = self._whole.run(names, copies)
        return {name: _first_block(each, self._batch_size) for name, each in zip(names, results, strict=True)}

    def feed_of(self, batch: Batch) -> dict[str, Array]:
        """The inputs by name, in the model's types."""
        names = self.network.inputs
        given = batch.keys or names
        if len(batch.arrays) != len(names) or set(given) != set(names):
            had = listing(batch.keys) if batch.keys else f"{len(batch.arrays)} without names"
            raise ValueError(f"The model takes the inputs {listing(names)}, but the data has {had}.")
        arrays = dict(zip(given, batch.arrays, strict=True))
        return {each.name: _fitted(arrays[each.name], each) for each in self.inputs}

    def plan_for(self, feed: Mapping[str, Array]) -> tuple[Sequence[Operation], int]:
        """The operations for one such sample, and how many copies of it they take."""
        shapes = tuple(each.shape for each in feed.values())
        if self._batch_size == 1:
            return self._operations, 1
        if shapes not in self._plans:
            alone = for_one_sample(self.network, self._operations, feed, self._batch_size)
            self._plans[shapes] = (self._operations, self._batch_size) if alone is None else (alone, 1)
        return self._plans[shapes]

    def computed(
        self, feed: Mapping[str, Array], wanted: Sequence[str], seen: dict[str, Value] | None = None
    ) -> dict[str, Value]:
        """One sample's `wanted` tensors, node by node and under the faults. `seen` gets every tensor."""
        operations, copies = self.plan_for(feed)
        if list(wanted) != self.network.outputs:
            operations = self.network.among(operations, wanted)

        def visit(name: str, value: Value) -> Value:
            if name in self._tampers:
                value = np.array(value, order="C")
                self._tampers[name](_first_block(value, copies).reshape(1, -1))
            if seen is not None:
                seen[name] = value
            return value

        repeated = {name: values.repeat(copies, 0) for name, values in feed.items()}
        results = self.network.run(operations, repeated, wanted, visit)
        return {name: _first_block(value, copies) for name, value in results.items()}

    @contextmanager
    def tampered(self, tampers: Mapping[str, Tamper]) -> Iterator[None]:
        earlier = self._tampers
        self._tampers = {**earlier, **tampers}
        try:
            yield
        finally:
            self._tampers = earlier

    def write_weight(self, name: str, flat: Ints, values: Array) -> None:
        """The whole session has its own copy of the weights, and so rests until every edit is undone."""
        stored = self.network.stored[name]
        before = stored.take(flat).tobytes()
        stored.put(flat, values)
        if self._edits:
            last_name, last_flat, last_before = self._edits[-1]
            if last_name == name and np.array_equal(last_flat, flat) and last_before == values.tobytes():
                self._edits.pop()
                return
        self._edits.append((name, flat, before))

    @property
    def holds_faults(self) -> bool:
        return bool(self._tampers or self._edits)

    @property
    def edited_weights(self) -> set[str]:
        return {name for name, _, _ in self._edits}


def _rebuilt(proto: onnx.ModelProto, libraries: Sequence[str]) -> OnnxModel:
    return OnnxModel(proto, libraries=libraries)


def _input(declared: onnx.ValueInfoProto) -> Input:
    tensor = declared.type.tensor_type
    if not tensor.elem_type:
        raise ValueError(f"The model's input {declared.name!r} is no tensor.")
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
    sizes = (each.dim_value if each.dim_value > 0 else each.dim_param or None for each in tensor.shape.dim)
    return Input(declared.name, "string" if dtype.kind == "O" else dtype.name, tuple(sizes))


def _fixed_batch_size(inputs: Sequence[Input]) -> int:
    """1 where it is free."""
    sizes = [each.shape[0] for each in inputs if each.shape and isinstance(each.shape[0], int)]
    return math.gcd(*sizes) if len(sizes) == len(inputs) and sizes else 1


def _fitted(array: Array, declared: Input) -> Array:
    """Floats take the model's type, and so do whole numbers that it can hold."""
    sizes = zip(declared.shape[1:], array.shape[1:], strict=False)
    fits = array.ndim == len(declared.shape) and all(
        own == size for own, size in sizes if isinstance(own, int)
    )
    if declared.shape and not fits:
        raise ValueError(
            f"The model's input {declared.name!r} has the shape {declared.shape}, whose first axis must be the "
            f"batch. But a sample has the shape {array.shape[1:]}."
        )
    if declared.dtype == "string":
        return np.asarray(np.frompyfunc(bytes.decode, 1, 1)(array))
    cast = np.ascontiguousarray(array, declared.dtype)
    is_float = cast.dtype.kind == "f"
    if is_float != (array.dtype.kind in "fV") or not (is_float or np.array_equal(cast, array)):
        raise TypeError(
            f"The model's input {declared.name!r} holds {declared.dtype}, but the data holds {array.dtype}. "
            "Convert and scale it as in training, such as with images / 255."
        )
    return cast


def _first_block(value: Value, copies: int) -> Value:
    """A view of the first of so many samples."""
    return value if copies == 1 else value[: len(value) // copies]


def _together(values: Sequence[Value]) -> Value:
    """The outputs of single samples, as that of their batch."""
    if isinstance(values[0], list):
        return [each for value in values for each in value]
    return np.concatenate(values) if values[0].shape[:1] == (1,) else np.stack(values)
