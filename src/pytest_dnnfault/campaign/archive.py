"""The container of saved campaigns and cached shards: an .npz of plain arrays, with a JSON header."""

import json
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..files import replacing

DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, KeyError, TypeError, ValueError, NotImplementedError)


def write_archive(path: Path, header: dict[str, Any], arrays: dict[str, NDArray[Any]]) -> None:
    members = {"header": np.frombuffer(json.dumps(header).encode(), np.uint8), **arrays}
    with replacing(path) as file:
        np.savez(file, **members)  # type: ignore[arg-type]


def read_archive(path: Path) -> tuple[dict[str, Any], dict[str, NDArray[Any]]]:
    """Raises one of DAMAGE for a file that is cut short, altered or of another kind."""
    with zipfile.ZipFile(path) as archive:
        if (damaged := archive.testzip()) is not None:
            raise zipfile.BadZipFile(f"{damaged} fails its checksum")
    with np.load(path, allow_pickle=False) as members:
        arrays = dict(members)
    return json.loads(arrays.pop("header").tobytes()), arrays
