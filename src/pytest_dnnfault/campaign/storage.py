"""The saved form of a campaign."""

from dataclasses import asdict
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

from ..analysis.classes import Classes
from ..analysis.evidence import Setting
from ..analysis.trials import Trials
from ..sites import Site
from .archive import DAMAGE, read_archive, write_archive
from .stages import Stage, Stages

_FORMAT = "pytest-dnnfault campaign"
# Version 1 always holds the struck values, and its setting has neither `uncovered` nor `task`.
_VERSION = 2


def save_stages(stages: Stages, path: Path, values: bool) -> None:
    if values:
        stages.read_values()
    header = {
        "format": _FORMAT,
        "version": _VERSION,
        "setting": asdict(stages.setting),
        "classes": len(stages.classes),
        "class_names": stages.classes.names,
        "provenance": stages.provenance,
        "planned_stages": stages.planned,
        "stages": [{"trials": len(stage.trials), "fallback": stage.fallback} for stage in stages.done],
    }
    arrays = {
        "clean": stages.done[0].clean,
        **Trials.joined([stage.trials for stage in stages.done]).columns(values=values),
    }
    write_archive(path, header, arrays if stages.labels is None else {**arrays, "labels": stages.labels})


def load_stages(path: Path) -> Stages:
    try:
        header, arrays = read_archive(path)
        if header["format"] != _FORMAT:
            raise KeyError("format")
        if header["version"] in range(1, _VERSION + 1):
            return _stages(header, arrays)
    except DAMAGE as error:
        raise ValueError(f"{path} is damaged, or is not a saved campaign ({error}).") from error
    raise ValueError(
        f"{path} has format version {header['version']}, and this release reads up to {_VERSION}. "
        "Upgrade pytest-dnnfault."
    )


def _stages(header: dict[str, Any], arrays: dict[str, Any]) -> Stages:
    fields = header["setting"]
    sites = tuple(Site(**{**site, "shape": tuple(site["shape"])}) for site in fields["sites"])
    bits = tuple(map(tuple, fields["bits"]))
    uncovered = tuple(fields.get("uncovered", ()))
    setting = Setting(**{**fields, "sites": sites, "bits": bits, "uncovered": uncovered})
    clean, labels = arrays.pop("clean"), arrays.pop("labels", None)
    trials, ranges = (
        Trials.from_columns(arrays),
        pairwise(accumulate((s["trials"] for s in header["stages"]), initial=0)),
    )
    done = [
        Stage(trials[start:stop], clean, stage["fallback"], has_values="before" in arrays)
        for stage, (start, stop) in zip(header["stages"], ranges, strict=True)
    ]
    classes = Classes(header["classes"], header["class_names"])
    return Stages(setting, classes, labels, header["provenance"], header["planned_stages"], done, None)
