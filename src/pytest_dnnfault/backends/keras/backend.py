"""The Keras back end."""

from contextlib import AbstractContextManager
from typing import Any

import keras
import tensorflow as tf

from ...data.samples import Batch
from ..learning import Learning
from ..outputs import OutputChoice
from ..protocol import Adapter, Backend, Rewriting, Singles
from ..recording import Recording, Watcher
from . import learning, rewriting
from .adapter import KerasAdapter, inference, returned
from .loading import open_model
from .watcher import KerasWatcher


class KerasBackend(Backend):
    @property
    def version(self) -> str:
        return f"keras {keras.__version__} on tensorflow {tf.__version__}"

    def call(self, model: Any, batch: Batch) -> Any:
        return returned(model, batch)

    def adapt(
        self, model: Any, probes: Batch, singles: Singles, output: OutputChoice, obstacle: str | None
    ) -> Adapter:
        return KerasAdapter(model, probes, singles, output, obstacle)

    def open(self, model: Any) -> Any:
        return open_model(model)

    def inference(self, model: Any) -> AbstractContextManager[object]:
        return inference(model)

    def after_fork(self) -> None:
        raise RuntimeError(
            "TensorFlow does not survive a fork. Give the executor mp_context=multiprocessing.get_context('spawn')."
        )

    def learning(self) -> Learning:
        return learning

    def rewriting(self) -> Rewriting:
        return rewriting

    def watcher(self, recording: Recording) -> Watcher:
        return KerasWatcher(recording)
