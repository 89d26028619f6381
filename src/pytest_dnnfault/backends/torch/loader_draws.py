"""Notes which rows a script's DataLoaders draw."""

from collections import deque
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.utils.data.dataloader import _BaseDataLoaderIter

from ..recorded import Draw
from ..recording import Recording


def watch_loaders(recording: Recording) -> None:
    """Note the positions of each batch that any DataLoader gives, however the script has wrapped it."""
    next_index: Any = _BaseDataLoaderIter._next_index
    next_batch = _BaseDataLoaderIter.__next__

    def noting_index(iterator: Any) -> Any:
        rows = next_index(iterator)
        # Workers are given positions ahead of time, and may outlast an epoch that was broken off.
        if getattr(iterator, "_noted_epoch", None) is not iterator._sampler_iter:
            iterator._noted_epoch = iterator._sampler_iter
            iterator._noted_rows = deque()
        iterator._noted_rows.append(rows)
        return rows

    def noting_batch(iterator: Any) -> Any:
        batch = next_batch(iterator)
        if pending := getattr(iterator, "_noted_rows", None):
            recording.draws["loader", id(iterator._dataset)] = Draw(pending.popleft(), _label_columns(batch))
        return batch

    for name, stand_in in (("_next_index", noting_index), ("__next__", noting_batch)):
        recording.cleanup.callback(setattr, _BaseDataLoaderIter, name, getattr(_BaseDataLoaderIter, name))
        setattr(_BaseDataLoaderIter, name, stand_in)


def _label_columns(batch: Any) -> list[Tensor]:
    """Class numbers have one axis. One-hot rows have two, as inputs may, but come last."""
    if not isinstance(batch, (list, tuple)):
        batch = list(batch.values()) if isinstance(batch, Mapping) else []
    tensors = [each for each in batch if isinstance(each, Tensor)]
    return [each for each in tensors if each.ndim == 1 or (each is tensors[-1] and each.ndim == 2)]
