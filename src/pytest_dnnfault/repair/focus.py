"""The classes that a repair is aimed at."""

from ..analysis.classes import ClassChoice, Classes
from ..analysis.probability import PerInference
from ..campaign.campaign import Campaign
from ..campaign.network import Network
from .diagnosis import Diagnosis

Aim = ClassChoice | Campaign | Network

# Of a campaign's classes, so many count as its weakest, but no more than one in so many.
_WEAKEST = 3
_USUAL_P = PerInference(0.01)


def focus_of(aim: Aim, diagnosis: Diagnosis | None, classes: Classes) -> list[int]:
    """By number. Without an aim, they are those of a diagnosis that the user gave."""
    if isinstance(aim, Campaign):
        aim = aim.network(_USUAL_P)
    if isinstance(aim, Network):
        _check_same_classes("The campaign", aim.classes, classes)
        against = "clean" if aim.parts[0].evidence.labels is None else "labels"
        count = min(_WEAKEST, max(1, len(classes) // _WEAKEST))
        return aim.classes.numbers(aim.weakest(count, against))
    if aim is not None:
        return classes.numbers(aim)
    if diagnosis is None:
        return []
    return sorted({*diagnosis.numbers(diagnosis.underfit), *diagnosis.numbers(diagnosis.overfit)})


def check_diagnosis(diagnosis: Diagnosis, classes: Classes) -> None:
    """Raise unless it is a diagnosis of a model with these classes."""
    if not isinstance(diagnosis, Diagnosis):
        raise TypeError(f"diagnosis must be what capture.diagnose() gives, not {type(diagnosis).__name__}.")
    labels = diagnosis.table.index.tolist()
    names = labels if isinstance(labels[0], str) else None
    _check_same_classes("The diagnosis", Classes(len(labels), names), classes)


def _check_same_classes(what: str, theirs: Classes, own: Classes) -> None:
    if len(theirs) != len(own):
        raise ValueError(f"{what} has {len(theirs)} classes, and the federation's model has {len(own)}.")
    if theirs.names and own.names and theirs.labels != own.labels:
        raise ValueError(f"{what} has other class names than the federation, or has them in another order.")
