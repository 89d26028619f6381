"""A campaign's main results, as plain data."""

import json
from dataclasses import asdict
from typing import Any

import pandas as pd

from ..analysis.evidence import Setting
from ..campaign.campaign import Campaign
from ..campaign.fingerprint import digest
from .details import details_of
from .record import Description


def describe_campaign(campaign: Campaign, detailed: bool) -> Description:
    evidence = campaign.evidence
    setting = evidence.setting
    return {
        "key": digest(setting, evidence.provenance, evidence.looks, len(campaign.stages.done[0].trials)),
        "provenance": evidence.provenance,
        "target": setting.target,
        "fault": setting.fault,
        "sampling": setting.sampling,
        "seed": setting.seed,
        "coverage": setting.coverage,
        "samples": len(evidence.clean),
        "trials": len(evidence.trials),
        "work": asdict(campaign.stages.work),
        "fallback": campaign.fallback,
        "accuracy": None if evidence.labels is None else rows(campaign.accuracy())[0],
        "failure_rate": rows(campaign.failure_rate())[0],
        "sites": rows(campaign.failure_rate("site").reset_index()),
        "sinks": rows(campaign.sinks()),
        "assumptions": _assumptions(setting),
        "details": details_of(campaign) if detailed else None,
    }


def _assumptions(setting: Setting) -> str:
    nonfinite = "is detected" if setting.nonfinite == "detected" else "counts as the class that argmax gives"
    return (
        "An inference meets at most one trial's faults, at a uniformly random value and bit of a site. "
        f"Samples are equally likely. An output with NaN or infinity {nonfinite}. Bounds have "
        f"{setting.confidence:.0%} confidence, and cover the sampling of faults on these samples."
    )


def rows(table: pd.DataFrame) -> list[dict[str, Any]]:
    """A table's rows, with None for NaN."""
    result: list[dict[str, Any]] = json.loads(table.to_json(orient="records", double_precision=15))
    return result
