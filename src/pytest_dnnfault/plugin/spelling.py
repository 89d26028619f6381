"""Refuses near misses of our markers and ini keys. pytest only warns, and the gate would go unjudged."""

import difflib
import re
import tomllib
from collections.abc import Iterable, Iterator
from pathlib import Path

import iniconfig
import pytest

from .markers import MARKERS
from .options import INI_KEYS

# One wrong letter in the shortest name, "bit_flip", leaves it 86% similar. "flip" alone is 73% similar.
_NEAR = 0.8
# Any unknown key that starts so was meant for this plugin, however far it is from a real one.
_OUR_PREFIXES = ("fault_", "fault-")


# First, so that it sees the tests that -m would leave out because of the very misspelling.
@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    """Only now has every conftest.py registered its own markers and keys."""
    for problem in [*_misspelt_keys(config), *_misspelt_markers(config, items)]:
        # Unlike an exception, a collection error also reaches the user from an xdist worker.
        config.hook.pytest_collectreport(report=pytest.CollectReport("", "failed", problem, []))


def _misspelt_markers(config: pytest.Config, items: list[pytest.Item]) -> Iterator[str]:
    # A marker is registered as "name", "name: text" or "name(arguments): text".
    seen = {re.split("[:(]", line)[0].strip() for line in config.getini("markers")}
    for item in items:
        for mark in item.iter_markers():
            if mark.name in seen:
                continue
            seen.add(mark.name)
            if meant := _nearest(mark.name.removeprefix("assert_"), MARKERS, _NEAR):
                yield (
                    f"Unknown marker {mark.name!r} on {item.nodeid}. Did you mean {meant!r}? "
                    "If the marker is your own, register it under the `markers` setting."
                )


def _misspelt_keys(config: pytest.Config) -> Iterator[str]:
    overridden = [setting.partition("=")[0] for setting in config.getoption("override_ini") or []]
    for key in sorted({*_keys_in(config.inipath), *overridden}):
        if _is_registered(config, key):
            continue
        cutoff = 0 if key.startswith(_OUR_PREFIXES) else _NEAR
        if meant := _nearest(key, INI_KEYS, cutoff):
            yield f"Unknown setting {key!r}. Did you mean {meant!r}? Valid: {', '.join(INI_KEYS)}."


def _is_registered(config: pytest.Config, key: str) -> bool:
    try:
        config.getini(key)
    except (TypeError, ValueError, pytest.UsageError) as error:
        # The other errors are about the value of a key that someone did register.
        return "unknown configuration value" not in str(error)
    return True


def _keys_in(path: Path | None) -> list[str]:
    """The keys in pytest's section of a settings file. pytest has no public way to list them."""
    if path is None:
        return []
    if path.suffix == ".toml":
        document = tomllib.loads(path.read_text("utf-8"))
        table = document.get("tool", {}).get("pytest", {})
        return [*document.get("pytest", {}), *table, *table.get("ini_options", {})]
    if path.suffix in (".ini", ".cfg"):
        sections = iniconfig.IniConfig(path).sections
        return [*sections.get("pytest", {}), *sections.get("tool:pytest", {})]
    return []


def _nearest(name: str, ours: Iterable[str], cutoff: float) -> str | None:
    by_letters = {_letters(each): each for each in ours}
    matches = difflib.get_close_matches(_letters(name), by_letters, n=1, cutoff=cutoff)
    return by_letters[matches[0]] if matches else None


def _letters(name: str) -> str:
    return re.sub("[-_ ]", "", name.lower())
