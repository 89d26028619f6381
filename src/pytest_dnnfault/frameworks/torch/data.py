"""Batches from a torch Dataset or DataLoader."""

from collections.abc import Iterator
from typing import Any

import torch
from numpy.typing import NDArray
from torch.utils import data


def to_numpy(tensor: torch.Tensor) -> NDArray[Any]:
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)


def batches(source: Any, model: Any, ordered: bool) -> Iterator[Any]:
    """Every sample once, in the data set's own order, whatever the loader shuffles or drops."""
    if not isinstance(source, data.DataLoader):
        source = data.DataLoader(source, batch_size=64)
    elif source.batch_size is not None:
        sampler: Any = source.sampler
        if isinstance(sampler, data.SubsetRandomSampler):
            sampler = sampler.indices
        elif isinstance(sampler, data.RandomSampler) or isinstance(source.dataset, data.IterableDataset):
            sampler = None
        elif ordered and isinstance(sampler, data.WeightedRandomSampler):
            raise ValueError("This loader draws at random, so separate labels cannot be matched to it.")
        source = data.DataLoader(
            source.dataset,
            batch_size=source.batch_size,
            sampler=sampler,
            collate_fn=source.collate_fn,
            num_workers=source.num_workers,
        )
    # Loaders and random transforms draw from the global generator.
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        yield from source
