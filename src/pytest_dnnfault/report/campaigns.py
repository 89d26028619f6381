"""A campaign's main results, as plain data."""

from dataclasses import asdict
from typing import Any

import pandas as pd

from ..analysis.advice import best_actions
from ..analysis.evidence import Evidence
from ..analysis.gates import blame_all
from ..campaign.campaign import Campaign
from ..campaign.runner import Work
from ..digests import arrays_digest, digest
from .details import details_of
from .record import Description


def describe_campaign(campaign: Campaign, *, details: bool, samples: bool = False) -> Description:
    """What reports show of a campaign.

    Args:
        campaign: Described by the stages that have run.
        details: Add the data behind the plots, and the worst faults.
        samples: Show the worst faults with their samples and struck values, which reveal the data.
    """
    campaign = campaign.so_far()
    evidence = campaign.evidence
    has_classes = evidence.known_classes is not None
    has_accuracy = evidence.gives_one_class and evidence.labels is not None
    setting = evidence.setting
    return {
        "key": _key(campaign),
        "provenance": evidence.provenance,
        "task": setting.task_title,
        "answer": _kind_of_answer(evidence),
        "target": setting.target,
        "fault": setting.fault,
        "sampling": setting.sampling,
        "seed": setting.seed,
        "coverage": setting.coverage,
        "uncovered": list(setting.uncovered),
        "samples": len(evidence.clean),
        "trials": len(evidence.trials),
        "work": asdict(campaign.runner.work if campaign.runner else Work()),
        "fallback": campaign.fallback,
        "accuracy": rows(campaign.accuracy())[0] if has_accuracy else None,
        "quality": _quality(campaign),
        "failure_rate": rows(campaign.failure_rate())[0],
        "sites": rows(campaign.failure_rate("site").reset_index()),
        "sinks": rows(campaign.sinks()) if has_classes else [],
        "actions": list(map(asdict, best_actions([blame_all(evidence, setting.bit_shares)]))),
        "assumptions": _assumptions(evidence),
        "details": details_of(campaign, samples=samples) if details else None,
    }


def _quality(campaign: Campaign) -> Description | None:
    """None without labels or a measure. With an "obstacle", there are no figures."""
    evidence = campaign.evidence
    quality = evidence.quality
    if quality is not None and quality.obstacle:
        return {"name": quality.name, "is_error": quality.is_error, "obstacle": quality.obstacle}
    if quality is None and not (evidence.gives_one_class and evidence.labels is not None):
        return None
    (row,) = rows(campaign.quality().reset_index(names="name"))
    return row | {"is_error": quality is not None and quality.is_error, "obstacle": None}


def _key(campaign: Campaign) -> str:
    """Equal for the same campaign, however many stages a test read.

    The outcomes count too: on the plain executor, models with equal provenance can compute differently.
    """
    evidence = campaign.evidence
    first = campaign.results.stages[0].trials
    classes = evidence.known_classes
    labels = None if evidence.labels is None else evidence.labels.tolist()
    return digest(
        evidence.setting,
        evidence.provenance,
        evidence.looks,
        None if classes is None else classes.labels,
        labels,
        evidence.quality and evidence.quality.name,
        evidence.clean.tolist(),
        arrays_digest([("predicted", first.predicted), ("failed", first.failed)]),
        None if first.events is None else first.events[first.failed].tolist(),
    )


def _kind_of_answer(evidence: Evidence) -> str:
    if evidence.gives_one_class:
        return "one class"
    return "class set" if evidence.has_class_sets else "no class"


def _assumptions(evidence: Evidence) -> str:
    setting = evidence.setting
    if setting.detects_nonfinite:
        nonfinite = "is detected"
    elif evidence.gives_one_class:
        nonfinite = "counts as the class that argmax gives"
    else:
        nonfinite = "is a failure"
    return (
        "An inference meets at most one trial's faults, at a uniformly random value and bit of a site. "
        "The overall failure rate gives every selected bit the same chance, so a site counts by its size. "
        f"Samples are equally likely. An output with NaN or infinity {nonfinite}. Bounds have "
        f"{100 * setting.confidence:g}% confidence, and cover the sampling of faults on these samples."
    )


def rows(table: pd.DataFrame) -> list[dict[str, Any]]:
    """A table's rows, with None for NaN."""
    # JSON from pandas would keep 15 decimals, and a risk can be far smaller.
    result: list[dict[str, Any]] = table.astype(object).where(table.notna(), None).to_dict("records")
    return result
