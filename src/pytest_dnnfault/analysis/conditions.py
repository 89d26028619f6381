"""What must be equal for the results of two campaigns to be comparable."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import combinations
from typing import Any

import numpy as np

from ..faults.formats import FIELDS, NumberFormat
from .evidence import CLASSIFICATION, Evidence, Setting

_FAULT_OPTIONS = ("target", "fault", "bits_per_fault", "faults_per_trial", "nonfinite")
ANY_CLASSIFICATION = "Classification()"


def faults_and_data(evidence: Evidence) -> dict[str, Any]:
    """The conditions of a campaign that do not depend on its model's layers or number format."""
    return {
        "data": evidence.provenance["data"],
        "task": judged_by(evidence.setting),
        "classes": len(evidence.known_classes or ()),
        **{name: getattr(evidence.setting, name) for name in _FAULT_OPTIONS},
    }


def same_subject(evidences: Sequence[Evidence]) -> bool:
    """Whether the campaigns ran on one model and data, under one task."""
    first = evidences[0]
    # A hardened model has its original's weights. The structure is None where it cannot be keyed.
    structures = {each.provenance.get("structure") for each in evidences} - {None}
    return len(structures) <= 1 and all(
        all(first.provenance.get(key) == each.provenance.get(key) for key in ("weights", "data"))
        and first.setting.defence == each.setting.defence
        and judged_by(first.setting) == judged_by(each.setting)
        and np.array_equal(first.clean, each.clean)
        for each in evidences
    )


def judged_by(setting: Setting) -> str:
    """The task with its options. Those of classification only tell where one model keeps its class."""
    if setting.task in (None, CLASSIFICATION):
        return ANY_CLASSIFICATION
    return setting.task_title


def differences(then: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """A phrase for each of today's conditions that was different."""
    return [f"{key} was {then.get(key)} and is {now[key]}" for key in now if then.get(key) != now[key]]


def same_bit_choice(first: Setting, second: Setting) -> bool:
    """Whether one value of `bits` selects the bits of both, whatever their number formats."""
    selected = [
        (site.format, set(bits))
        for setting in (first, second)
        for site, bits in zip(setting.sites, setting.bits, strict=True)
    ]
    if all(len(bits) == number_format.width for number_format, bits in selected):
        return True
    for count in range(len(FIELDS)):
        for fields in combinations(FIELDS, count):
            # A format that lacks one of the fields rules this choice out.
            with suppress(ValueError):
                if _explains(fields, selected):
                    return True
    return False


def _explains(fields: Sequence[str], selected: Sequence[tuple[NumberFormat, set[int]]]) -> bool:
    """Whether each selection consists of these fields, and of bit numbers that all have in common."""
    numbers = set.intersection(*(bits for _, bits in selected))
    return all(bits == numbers.union(*map(number_format.field, fields)) for number_format, bits in selected)
