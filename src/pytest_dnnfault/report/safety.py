"""A model's safety figures, as plain data."""

from collections import Counter
from dataclasses import asdict

from ..analysis.advice import best_actions
from ..digests import digest
from ..safety.safety import Safety
from .campaigns import rows
from .record import Description

_MOST_CLASSES = 100


def describe_safety(safety: Safety) -> Description:
    """What reports show of it, by the stages that have run. Classes without a silent failure are left out."""
    safety = safety.so_far()
    ledger = safety.ledger
    evidences = [account.evidence for account in ledger.accounts]
    provenance = evidences[0].provenance
    classes = []
    if evidences[0].known_classes is not None:
        by_class = safety.fit("class").query("estimate > 0")
        classes = rows(by_class.nlargest(_MOST_CLASSES, "estimate").reset_index())
    blames = [account.blame(part) for part, account in enumerate(ledger.accounts)]
    is_guarded = any(account.recomputed.any() for account in ledger.accounts)
    return {
        "key": digest(
            [each.setting for each in evidences], provenance, safety.hardware, ledger.mechanisms, is_guarded
        ),
        "provenance": provenance,
        "hardware": asdict(safety.hardware),
        "protection": dict(Counter(filter(None, ledger.mechanisms))),
        "guarded": is_guarded,
        "coverage": ledger.assessed,
        "trials": sum(len(each.trials) for each in evidences),
        "fit": rows(safety.fit())[0],
        "diagnostic_coverage": rows(safety.diagnostic_coverage())[0],
        "outcomes": rows(safety.outcomes().reset_index()),
        "sites": rows(safety.table().reset_index()),
        "classes": classes,
        "actions": list(map(asdict, best_actions(blames, reloads=True))),
    }
