"""The container of saved campaigns and cached shards: an .npz of plain arrays, with a JSON header."""

import json
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from ..columns import Array
from ..files import replacing

# What zipfile, NumPy and json raise between them on a bad file.
DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, KeyError, TypeError, ValueError, NotImplementedError)


def write_archive(path: Path, header: dict[str, Any], arrays: dict[str, Array]) -> None:
    """No array may be named "header"."""
    members = {"header": np.frombuffer(json.dumps(header).encode(), np.uint8), **arrays}
    with replacing(path) as file:
        np.savez(file, **members)  # type: ignore[arg-type]


def read_archive(path: Path) -> tuple[dict[str, Any], dict[str, Array]]:
    """Raises one of DAMAGE for a file that is cut short, altered or of another kind."""
    with zipfile.ZipFile(path) as archive:
        damaged = archive.testzip()
        if damaged is not None:
            raise zipfile.BadZipFile(f"{damaged} fails its checksum")
    with np.load(path, allow_pickle=False) as members:
        arrays = dict(members)
    return json.loads(arrays.pop("header").tobytes()), arrays
