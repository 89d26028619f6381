"""The ONNX back end."""

from typing import Any

import onnxruntime

from ...data.samples import Batch
from ..joining import Cut
from ..outputs import Judged
from ..protocol import Adapter, Backend, Rewriting, Singles
from . import rewriting
from .adapter import OnnxAdapter
from .cut import find_cut
from .model import OnnxModel


class OnnxBackend(Backend):
    @property
    def version(self) -> str:
        return f"onnxruntime {onnxruntime.__version__}"

    def call(self, model: OnnxModel, batch: Batch) -> Any:
        if model.value_sized is not None and len(batch) > 1:
            # Their outputs may have one shape by chance.
            raise ValueError(
                "The sizes in this model may depend on the data, so it takes one sample at a time."
            )
        return model.returned(batch)

    def adapt(
        self, model: Any, probes: Batch, singles: Singles, output: Judged, obstacle: str | None
    ) -> Adapter:
        return OnnxAdapter(model, probes, singles, output, obstacle)

    def cut(self, model: OnnxModel, probes: Batch, singles: Singles, *, needed: bool) -> Cut:
        return find_cut(model, probes)

    def open(self, model: Any) -> OnnxModel:
        return model if isinstance(model, OnnxModel) else OnnxModel(model)

    def rewriting(self) -> Rewriting:
        return rewriting
