"""Turns messages into bytes and back. They are JSON and plain arrays, never pickles."""

import io
import json
from collections.abc import Mapping
from dataclasses import fields
from typing import Any, TypeVar

import numpy as np

from ...columns import Array

Kind = TypeVar("Kind", bound=type)

# Decoding builds no other objects than these.
_KINDS: dict[str, type] = {}
_HEADER = "header"


def travels(kind: Kind) -> Kind:
    """Let a dataclass travel. Its fields may hold numbers, text, bytes, arrays, lists, dicts and others of its like."""
    _KINDS[kind.__name__] = kind
    return kind


def encode(message: object) -> bytes:
    """An `.npz` file: the message's arrays, and a JSON header with all the rest."""
    arrays: dict[str, Array] = {}
    header = json.dumps(_described(message, arrays)).encode()
    arrays[_HEADER] = np.frombuffer(header, np.uint8)
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)  # type: ignore[arg-type]
    return buffer.getvalue()


def decode(data: bytes) -> Any:
    """The message. It came from another machine, so the caller checks its type."""
    with np.load(io.BytesIO(data), allow_pickle=False) as arrays:
        return _rebuilt(json.loads(arrays[_HEADER].tobytes()), arrays)


def _described(value: Any, arrays: dict[str, Array]) -> Any:
    """The value for JSON. Bulky values go to `arrays`, and leave their name behind."""
    name = str(len(arrays))
    if isinstance(value, np.ndarray):
        # `savez` would pickle it, and cannot be told not to before NumPy 2.2.
        if value.dtype.hasobject:
            raise ValueError("An array of Python objects cannot travel, since it would be a pickle.")
        arrays[name] = value
        return {"array": name}
    if isinstance(value, bytes):
        arrays[name] = np.frombuffer(value, np.uint8)
        return {"bytes": name}
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, list | tuple):
        return [_described(each, arrays) for each in value]
    if isinstance(value, dict):
        return {"dict": {key: _described(each, arrays) for key, each in value.items()}}
    if type(value) in _KINDS.values():
        own = {field.name: getattr(value, field.name) for field in fields(value)}
        return {"record": type(value).__name__, "fields": _described(own, arrays)}
    return value


def _rebuilt(described: Any, arrays: Mapping[str, Array]) -> Any:
    match described:
        case {"array": name}:
            return arrays[name]
        case {"bytes": name}:
            return arrays[name].tobytes()
        case list():
            return [_rebuilt(each, arrays) for each in described]
        case {"dict": items}:
            return {key: _rebuilt(each, arrays) for key, each in items.items()}
        case {"record": kind, "fields": own}:
            return _KINDS[kind](**_rebuilt(own, arrays))
    return described
