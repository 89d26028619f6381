"""Digests of everything that a campaign's trials depend on."""

from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import xxhash
from numpy.typing import NDArray

from .. import __version__
from ..frameworks.interface import Adapter
from ..frameworks.samples import Samples

_BATCH = 64
_fixed_inputs: "WeakKeyDictionary[Samples, str]" = WeakKeyDictionary()


def digest(*texts: object) -> str:
    return xxhash.xxh3_128_hexdigest(repr(texts).encode())


def _arrays_digest(named: Iterable[tuple[str, NDArray[Any]]]) -> str:
    state = xxhash.xxh3_128()
    for name, array in named:
        state.update(f"{name} {array.dtype.str} {array.shape}".encode())
        state.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return state.hexdigest()


def weights_digest(adapter: Adapter) -> str:
    return _arrays_digest(adapter.state())


def data_digest(samples: Samples) -> str:
    """Of the inputs and the labels. Baselines hold it, so its value must never change."""
    if samples not in _fixed_inputs:
        batches = samples.views(_BATCH)
        inputs = _arrays_digest((str(batch.keys), array) for batch in batches for array in batch.arrays)
        if samples.is_private:
            _fixed_inputs[samples] = inputs
    else:
        inputs = _fixed_inputs[samples]
    labels = [] if samples.labels is None else [("labels", samples.labels)]
    return digest(inputs, _arrays_digest(labels))


@cache
def own_digest() -> str:
    """Of this package's code, which can change between installs from a repository under one version."""
    return digest([path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py"))])


def versions(adapter: Adapter) -> dict[str, str]:
    return {"pytest-dnnfault": __version__, "numpy": np.__version__, "framework": adapter.version}
