"""A campaign's main results, as plain data."""

import json
from dataclasses import asdict
from typing import Any

import pandas as pd

from ..campaign.campaign import Campaign
from ..campaign.fingerprint import digest
from .record import Description


def describe_campaign(campaign: Campaign) -> Description:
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
    }


def rows(table: pd.DataFrame) -> list[dict[str, Any]]:
    """A table's rows, with None for NaN."""
    result: list[dict[str, Any]] = json.loads(table.to_json(orient="records", double_precision=15))
    return result
