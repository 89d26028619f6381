"""The baseline file: versioned JSON with one entry per test, in a stable order."""

import json
from pathlib import Path
from typing import Any

from ..files import replacing

_FORMAT, _VERSION = "pytest-dnnfault baseline", 1
_FIELDS = ("conditions", "answers", "failure_rate", "misclassification", "sink_shares")


def read_baseline(path: Path) -> dict[str, Any]:
    """The entries by test; none if the file does not exist."""
    if not path.exists():
        return {}
    try:
        document = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(document, dict) or document.get("format") != _FORMAT:
        raise ValueError(f"{path} is not a pytest-dnnfault baseline.")
    if document.get("version") != _VERSION:
        raise ValueError(
            f"{path} has format version {document.get('version')!r}, and this release reads up to {_VERSION}. "
            "Upgrade pytest-dnnfault."
        )
    entries = document.get("tests")
    if not isinstance(entries, dict):
        raise ValueError(f"{path} has no 'tests'.")
    for test, entry in entries.items():
        if missing := [name for name in _FIELDS if not isinstance(entry, dict) or name not in entry]:
            raise ValueError(f"{path}: the entry of {test} lacks {missing[0]!r}.")
        if not _holds_probabilities(entry):
            raise ValueError(
                f"{path}: in the entry of {test}, an estimate or bound is not a number from 0 to 1."
            )
    return entries


def _holds_probabilities(entry: dict[str, Any]) -> bool:
    try:
        tables = [*entry["misclassification"].values(), *entry["sink_shares"].values()]
        estimates = [entry["failure_rate"], *(estimate for table in tables for estimate in table.values())]
        return all(0 <= each[name] <= 1 for each in estimates for name in ("estimate", "lower", "upper"))
    except (AttributeError, KeyError, TypeError):
        return False


def update_baseline(path: Path, entries: dict[str, Any]) -> None:
    """Replace these entries, and keep all others."""
    tests = dict(sorted({**read_baseline(path), **entries}.items()))
    text = json.dumps({"format": _FORMAT, "version": _VERSION, "tests": tests}, indent=1, ensure_ascii=False)
    with replacing(path) as file:
        file.write(f"{text}\n".encode())
