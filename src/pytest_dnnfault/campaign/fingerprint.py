"""Digests of everything that a campaign's trials depend on."""

from collections.abc import Iterable
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from .. import __version__
from ..frameworks.interface import Adapter
from ..frameworks.samples import Samples

_BATCH = 64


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


def layer_settings(adapter: Adapter) -> list[Any]:
    """Every layer object with its plain attributes, to notice edits to a model that is already captured."""
    return [
        (
            layer,
            [
                (name, value)
                for name, value in getattr(layer, "__dict__", {}).items()
                if _is_setting(name, value)
            ],
        )
        for layer in adapter.layers()
    ]


def _is_setting(name: str, value: object) -> bool:
    return type(value) in (int, float, str, bool, FunctionType) and name[0] != "_" and name != "training"


def data_digest(samples: Samples) -> str:
    """Of the inputs and the labels."""
    inputs = ((str(batch.keys), array) for batch in samples.batches(_BATCH) for array in batch.arrays)
    labels = [] if samples.labels is None else [("labels", samples.labels)]
    return digest(_arrays_digest(inputs), _arrays_digest(labels))


def structure_digest(adapter: Adapter) -> str | None:
    """Of what the model computes, or None when that is not known in full."""
    text = None if adapter.graph is None or adapter.graph.branches_on_inputs else adapter.graph.structure()
    return None if text is None else digest(text)


@cache
def own_digest() -> str:
    """Of this package's code, which can change between installs from a repository under one version."""
    return digest([path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py"))])


def versions(adapter: Adapter) -> dict[str, str]:
    return {"pytest-dnnfault": __version__, "numpy": np.__version__, "framework": adapter.version}
