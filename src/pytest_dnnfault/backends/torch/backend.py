"""The PyTorch back end."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn

from ...data.samples import Batch
from ..learning import Learning
from ..outputs import OutputChoice
from ..protocol import Adapter, Backend, Rewriting, Singles
from ..recording import Recording, Watcher
from . import learning, rewriting
from .adapter import TorchAdapter
from .calling import returned
from .loading import open_model
from .state import inference, settling
from .watcher import TorchWatcher


class TorchBackend(Backend):
    @property
    def version(self) -> str:
        return f"torch {torch.__version__}"

    def call(self, model: nn.Module, batch: Batch) -> Any:
        with settling(model):
            return returned(model, batch)

    def adapt(
        self, model: Any, probes: Batch, singles: Singles, output: OutputChoice, obstacle: str | None
    ) -> Adapter:
        return TorchAdapter(model, probes, singles, output, obstacle)

    def open(self, model: Any) -> nn.Module:
        return open_model(model)

    def inference(self, model: nn.Module) -> AbstractContextManager[object]:
        return inference(model)

    def after_fork(self) -> None:
        # OpenMP's threads do not survive a fork, and waiting for them would hang.
        torch.set_num_threads(1)

    def learning(self) -> Learning:
        return learning

    def rewriting(self) -> Rewriting:
        return rewriting

    def watcher(self, recording: Recording) -> Watcher:
        return TorchWatcher(recording)
