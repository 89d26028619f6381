"""Command-line options and their ini keys."""

from dataclasses import dataclass

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("dnnfault", "fault campaigns on neural networks")
    group.addoption("--fault-campaign", action="store_true", help="Run fault campaigns and repairs.")
    for name, metavar, text in (
        ("seed", "N", "Seed of campaigns and repairs whose marker gives none (default: 0)."),
        ("trials", "N", "Trials per site, where the marker sets no size (default: as many as gates need)."),
        ("scheduler", "ADDRESS", "Run campaigns on the Dask cluster at this address."),
    ):
        group.addoption(f"--fault-{name}", metavar=metavar, help=text)
        parser.addini(f"fault_{name}", text, default=None)


@dataclass(frozen=True)
class Options:
    enabled: bool
    seed: int
    trials: int | None
    scheduler: str | None

    @classmethod
    def of(cls, config: pytest.Config) -> "Options":
        return cls(
            enabled=config.getoption("fault_campaign"),
            seed=_integer(config, "seed", 0) or 0,
            trials=_integer(config, "trials", 1),
            scheduler=_text(config, "scheduler"),
        )


def _text(config: pytest.Config, name: str) -> str | None:
    value = config.getoption(f"fault_{name}")
    value = config.getini(f"fault_{name}") if value is None else value
    return None if value is None else str(value)


def _integer(config: pytest.Config, name: str, lowest: int) -> int | None:
    text = _text(config, name)
    if text is not None and not (text.replace("_", "").isdecimal() and int(text) >= lowest):
        raise pytest.UsageError(f"--fault-{name} (fault_{name}) needs a whole number from {lowest}, not {text!r}.")
    return None if text is None else int(text)


OPTIONS = pytest.StashKey[Options]()
