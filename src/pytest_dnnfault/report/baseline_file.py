"""The baseline file: versioned JSON with one entry per test, in a stable order."""

import json
from pathlib import Path
from typing import Any

from ..analysis.release import VERSION, VERSIONS, read_release
from ..files import replacing
from ..safety.baseline import holds_fit, read_fit

_FORMAT = "pytest-dnnfault baseline"


def read_baseline(path: Path) -> dict[str, Any]:
    """The entries by test; none if the file does not exist. Each entry keeps the format that it was made in."""
    if not path.exists():
        return {}
    try:
        document = json.loads(path.read_bytes(), object_pairs_hook=_without_repeats)
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(document, dict) or document.get("format") != _FORMAT:
        raise ValueError(f"{path} is not a pytest-dnnfault baseline.")
    if document.get("version") not in VERSIONS:
        raise ValueError(
            f"{path} has format version {document.get('version')!r}, and this release reads up to {VERSION}. "
            "Upgrade pytest-dnnfault."
        )
    entries = document.get("tests")
    if not isinstance(entries, dict):
        raise ValueError(f"{path} has no 'tests'.")
    for test, entry in entries.items():
        read = read_fit if holds_fit(entry) else read_release
        read(entry, f"{path}: the entry of {test}")
    return entries


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A merge that keeps both sides repeats a key, and JSON would silently take the last."""
    table = {}
    for key, value in pairs:
        if key in table:
            raise ValueError(f"{key!r} occurs twice")
        table[key] = value
    return table


def update_baseline(path: Path, entries: dict[str, Any]) -> None:
    """Replace these entries, and keep all others as they are."""
    tests = dict(sorted({**read_baseline(path), **entries}.items()))
    text = json.dumps({"format": _FORMAT, "version": VERSION, "tests": tests}, indent=1, ensure_ascii=False)
    with replacing(path) as file:
        file.write(f"{text}\n".encode())
