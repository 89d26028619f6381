"""A PyTorch model, as the engine sees it."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from ...sites import Site
from ..graph import CaptureError, Graph
from ..interface import Arrays, Tamper
from ..outputs import pick_scores
from ..samples import Batch
from .arrays import TorchArrays, to_numpy
from .capture import capture
from .hooks import Hooks, Keeper
from .naming import captured_sites, uncaptured_sites
from .observer import Place
from .tracer import Trace, Tracer
from .weights import Weights

_LINEAR_ENDINGS = ("linear", "addmm", "matmul", "conv1d", "conv2d", "conv3d", "dequantize")


@contextmanager
def inference(model: nn.Module) -> Iterator[None]:
    """Inference mode for a while; afterwards every module has its own mode again."""
    with ExitStack() as undo:
        for module in model.modules():
            if module.training:
                undo.callback(setattr, module, "training", True)
                module.training = False
        # Tensors made under torch.inference_mode do not record in-place changes, which tracing must see.
        undo.enter_context(torch.inference_mode(False))
        undo.enter_context(torch.no_grad())
        # Compiled parts would not notice hooks that came after their compilation.
        if "torch._dynamo" in sys.modules:
            undo.enter_context(torch.compiler.set_stance("force_eager"))
        yield


def input_tensors(model: nn.Module, batch: Batch) -> list[torch.Tensor]:
    """Copies of the inputs on the model's device. Floats and bytes take the model's type."""
    own = next((t for t in chain(model.parameters(), model.buffers()) if t.is_floating_point()), None)
    dtype, device = (torch.float32, None) if own is None else (own.dtype, own.device)
    return [
        torch.tensor(np.ascontiguousarray(array), device=device).to(dtype)
        if array.dtype.kind == "f" or array.dtype == np.uint8
        else torch.tensor(np.ascontiguousarray(array), device=device)
        for array in batch.arrays
    ]


def call_model(model: nn.Module, batch: Batch) -> torch.Tensor:
    """The class scores of a batch."""
    tensors = input_tensors(model, batch)
    output = model(*tensors) if batch.keys is None else model(**dict(zip(batch.keys, tensors, strict=True)))
    scores = pick_scores(output)
    if not isinstance(scores, torch.Tensor):
        raise TypeError(f"The model must return a tensor of class scores, not {type(scores).__name__}.")
    return scores


class TorchAdapter:
    version = f"torch {torch.__version__}"

    def __init__(self, model: nn.Module, probes: Batch, singles: Callable[[], Iterable[Batch]]) -> None:
        self.model = model
        arrays = TorchArrays(input_tensors(model, probes)[0].device)
        self.arrays: Arrays = arrays
        self._weights = Weights(model, arrays)
        self.weight_owner, self.state = self._weights.owner, self._weights.state
        self.read_weight, self.write_weight = self._weights.read, self._weights.write
        self.graph: Graph | None = None
        self.obstacle: str | None = None
        used = None
        with self.inference():
            trace = self._trace(probes)
            try:
                captured = capture(trace, self._trace(probes[[0, 1, 0]]), self._weights.names)
                found = captured_sites(model, trace, captured.batchings, captured.live)
                self.graph = captured.graph(trace, {each.site.name: each.op for each in found})
                used = {name for number in captured.live for name in trace.ops[number].weights}
            except CaptureError as error:
                self.obstacle = str(error)
                found = uncaptured_sites(model, map(self._trace, singles()))
        self.batchable = self.graph is not None
        self.last_step = _last_step(trace)
        self._found = {each.site.name: each for each in found}
        self.sites: Sequence[Site] = [*(each.site for each in found), *self._weights.sites(used)]

    def _trace(self, batch: Batch) -> Trace:
        tracer = Tracer(self.model, self._weights)
        with tracer.attached():
            return tracer.finish(call_model(self.model, batch))

    def tensors(self, batch: Batch) -> list[torch.Tensor]:
        return input_tensors(self.model, batch)

    def scores(self, batch: Batch) -> NDArray[Any]:
        return to_numpy(self.output(batch))

    def output(self, batch: Batch) -> torch.Tensor:
        scores = call_model(self.model, batch)
        if len(batch) == 1 and scores.shape[:1] != (1,):
            scores = scores[None]
        if scores.shape[:1] != (len(batch),):
            raise ValueError(f"For {len(batch)} samples the model returned shape {tuple(scores.shape)}.")
        return scores

    def place_of(self, site: str) -> Place:
        return self._found[site].place

    @contextmanager
    def keeping(self, sites: Sequence[str]) -> Iterator[Mapping[str, torch.Tensor]]:
        keeper = Keeper(
            self.model, {self.place_of(name): (self._found[name].batching, name) for name in sites}
        )
        with keeper.attached() if sites else nullcontext():
            yield keeper.kept

    def layers(self) -> Iterable[nn.Module]:
        return self.model.modules()

    def inference(self) -> AbstractContextManager[object]:
        return inference(self.model)

    def tampered(self, tampers: Mapping[str, Tamper]) -> AbstractContextManager[object]:
        if not tampers:
            return nullcontext()
        found = self._found
        by_place = {found[name].place: (found[name].batching, tamper) for name, tamper in tampers.items()}
        return Hooks(self.model, by_place).attached()


def _last_step(trace: Trace) -> str:
    op = trace.ops[trace.output]
    while op.sources and (op.is_view or op.name in ("reshape", "flatten", "contiguous", "to", "float")):
        op = trace.ops[op.sources[0]]
    return "sigmoid" if op.name == "sigmoid" else "linear" if op.name in _LINEAR_ENDINGS else "other"


adapt = TorchAdapter
