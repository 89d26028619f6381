"""Command-line options and their ini keys."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("dnnfault", "fault campaigns on neural networks")
    group.addoption("--fault-campaign", action="store_true", help="Run fault campaigns and repairs.")
    for name, metavar, text in (
        ("seed", "N", "Seed of campaigns and repairs whose marker gives none (default: 0)."),
        ("trials", "N", "Trials per site, where the marker sets no size (default: as many as gates need)."),
        ("scheduler", "ADDRESS", "Run campaigns on the Dask cluster at this address."),
        ("baseline", "PATH", "Compare every campaign with its entry in this JSON file."),
    ):
        group.addoption(f"--fault-{name}", metavar=metavar, help=text)
        parser.addini(f"fault_{name}", text, default=None)
    group.addoption("--fault-baseline-update", action="store_true", help="Write the baseline's entries anew.")
    parser.addini(
        "fault_baseline_tolerance", "The share by which a risk may exceed the baseline's.", default="0.5"
    )
    text = "Write a report: .html, .json or .md. May be repeated."
    group.addoption("--fault-report", action="append", metavar="PATH", help=text)
    parser.addini("fault_report", text, "paths")


@dataclass(frozen=True)
class Options:
    enabled: bool
    seed: int
    trials: int | None
    scheduler: str | None
    reports: list[Path]
    baseline: Path | None
    update_baseline: bool
    tolerance: float

    @classmethod
    def of(cls, config: pytest.Config) -> "Options":
        """Paths on the command line start from the working folder, and those in a settings file from its own."""
        enabled, here = config.getoption("fault_campaign"), config.invocation_params.dir
        for name in ("report", "baseline", "baseline_update"):
            if config.getoption(f"fault_{name}") and not enabled:
                raise pytest.UsageError(f"--fault-{name.replace('_', '-')} needs --fault-campaign.")
        reports = [here / path for path in config.getoption("fault_report") or config.getini("fault_report")]
        if odd := [path for path in reports if path.suffix.lower() not in (".html", ".json", ".md")]:
            raise pytest.UsageError(
                f"A fault report's name must end in .html, .json or .md, unlike {odd[0].name}."
            )
        start = here if config.getoption("fault_baseline") or not config.inipath else config.inipath.parent
        baseline = start / name if (name := _text(config, "baseline") or "") and enabled else None
        if config.getoption("fault_baseline_update") and baseline is None:
            raise pytest.UsageError("--fault-baseline-update needs --fault-baseline=PATH.")
        if baseline and baseline.resolve() in [path.resolve() for path in reports]:
            raise pytest.UsageError(f"{baseline} cannot be both the baseline and a report.")
        return cls(
            enabled=enabled,
            seed=_integer(config, "seed", 0) or 0,
            trials=_integer(config, "trials", 1),
            scheduler=_text(config, "scheduler"),
            reports=reports if enabled else [],
            baseline=baseline,
            update_baseline=config.getoption("fault_baseline_update"),
            tolerance=_tolerance(config),
        )


def _tolerance(config: pytest.Config) -> float:
    with suppress(TypeError, ValueError):
        if 0 < (tolerance := float(config.getini("fault_baseline_tolerance"))) < float("inf"):
            return tolerance
    raise pytest.UsageError("fault_baseline_tolerance needs a number above 0, such as 0.5.")


def _text(config: pytest.Config, name: str) -> str | None:
    value = config.getoption(f"fault_{name}")
    value = config.getini(f"fault_{name}") if value is None else value
    return None if value is None else str(value)


def _integer(config: pytest.Config, name: str, lowest: int) -> int | None:
    text = _text(config, name)
    if text is not None and not (text.replace("_", "").isdecimal() and int(text) >= lowest):
        raise pytest.UsageError(
            f"--fault-{name} (fault_{name}) needs a whole number from {lowest}, not {text!r}."
        )
    return None if text is None else int(text)


OPTIONS = pytest.StashKey[Options]()
