"""What the person who signs reads first: for each model, what was and was not gated, its FIT, and what to do."""

import subprocess
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from ..errors import listing
from ..faults.sites import TARGETS
from .record import WHOLE, Description

_CLEAN_GATES = {"accuracy", "quality"}
_BASELINE_UPDATE = "baseline precision"
_MOST_FITS = 3


def commit_at(folder: Path) -> str | None:
    """Git's hash of the commit, with "-dirty" if tracked files differ from it. None outside a repository."""
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return None


def models_of(
    campaigns: Sequence[Description], safeties: Sequence[Description], failed_tests: Collection[str]
) -> list[Description]:
    """One that a test failed on comes first, then one with a gated FIT, then the one with the most gates."""
    by_model = defaultdict(list)
    for campaign in campaigns:
        by_model[_model_key(campaign)].append(campaign)
    models = []
    for key, own in by_model.items():
        own_safeties = [safety for safety in safeties if _model_key(safety) == key]
        models.append(_model(own, own_safeties, failed_tests))
    return sorted(models, key=lambda model: (not model["failed"], not model["fits"], -len(model["gated"])))


def with_gates_of(repairs: Sequence[Description], campaign: Description) -> Description:
    """A repair's gates on accuracy count for the model that it made."""
    gates = set(campaign["gates"])
    for repair in repairs:
        is_named_alike = repair["repaired_name"] == campaign["provenance"]["model"]
        if is_named_alike and set(repair["tests"]) & set(campaign["tests"]):
            gates.update(repair["gates"])
    return campaign | {"gates": sorted(gates)}


def _model_key(result: Description) -> tuple[object, ...]:
    return tuple(result["provenance"][name] for name in ("model", "weights", "structure"))


def _model(
    campaigns: Sequence[Description], safeties: Sequence[Description], failed_tests: Collection[str]
) -> Description:
    def weight_of(campaign: Description) -> tuple[object, ...]:
        has_failed = any(test in failed_tests for test in campaign["tests"])
        return bool(_gates_of(campaign)), has_failed, campaign["coverage"]

    provenance = campaigns[0]["provenance"]
    fits = _leading_fits(safeties)
    leading = fits[0] if fits else max(campaigns, key=weight_of)
    return {
        "name": provenance["model"],
        "weights": provenance["weights"],
        "failed": any(test in failed_tests for campaign in campaigns for test in campaign["tests"]),
        "fits": [
            {name: safety[name] for name in ("fit", "hardware", "protection", "guarded", "coverage")}
            for safety in fits
        ],
        "gated": list(dict.fromkeys(_gated(campaigns))),
        "not_gated": list(_not_gated(campaigns)),
        "risk": "the FIT" if fits else f"the failures under {leading['fault']} in {leading['target']}",
        "actions": leading["actions"],
    }


def _leading_fits(safeties: Sequence[Description]) -> list[Description]:
    """The gated ones, if there are any. That of the most bits comes first, and among equals the highest."""
    gated = [safety for safety in safeties if _gates_of(safety)]

    def weight_of(safety: Description) -> tuple[float, float]:
        return round(sum(safety["coverage"].values()), 3), safety["fit"]["estimate"]

    return sorted(gated or safeties, key=weight_of, reverse=True)[:_MOST_FITS]


def _gates_of(result: Description) -> list[str]:
    return [gate for gate in result["gates"] if gate != _BASELINE_UPDATE]


def _fault_gates_of(campaign: Description) -> list[str]:
    return [gate for gate in _gates_of(campaign) if gate not in _CLEAN_GATES]


def _gated(campaigns: Sequence[Description]) -> Iterator[str]:
    for gate in sorted(_CLEAN_GATES):
        if any(gate in campaign["gates"] for campaign in campaigns):
            yield f"{gate} without faults"
    for campaign in campaigns:
        if gates := _fault_gates_of(campaign):
            faults = f"{campaign['fault']} in {campaign['coverage']:.1%} of the {campaign['target']}' bits"
            yield f"{', '.join(gates)}, under {faults}"


def _not_gated(campaigns: Sequence[Description]) -> Iterator[str]:
    gates = {gate for campaign in campaigns for gate in campaign["gates"]}
    if not gates & _CLEAN_GATES:
        yield "how good the answers are without faults"
    for target in TARGETS:
        own = [
            campaign for campaign in campaigns if campaign["target"] == target and _fault_gates_of(campaign)
        ]
        if not own:
            yield f"faults in the {target}"
            continue
        widest = max(own, key=lambda campaign: campaign["coverage"])
        if widest["coverage"] < WHOLE:
            yield f"up to {1 - widest['coverage']:.1%} of the {target}' bits"
        if widest["uncovered"]:
            yield f"what no fault can strike: {listing(widest['uncovered'])}"
    if "FIT" not in gates:
        yield "the FIT"
