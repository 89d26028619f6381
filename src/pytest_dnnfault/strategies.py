"""Hypothesis strategies for faults and samples.

Harmful faults are rare, so most draws come from those that a quick campaign found harmful. Every
fault keeps a chance. These strategies find counterexamples; they cannot estimate rates.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar
from weakref import WeakKeyDictionary

import numpy as np
from hypothesis import strategies as st
from hypothesis.errors import InvalidArgument

from .analysis.classes import ClassChoice
from .analysis.evidence import Setting
from .analysis.trials import Trials
from .campaign.pilot import pilot
from .campaign.spec import Spec
from .columns import Array, Mask
from .errors import check_integer
from .faults.formats import BitChoice
from .faults.kinds import FLIP, STUCK_AT_0, STUCK_AT_1, BitFlip, StuckAt
from .faults.sites import ACTIVATIONS, SiteChoice
from .subject.examination import Examination
from .subject.subject import Subject
from .tasks.rulings import classes_of, clean_answers

_T = TypeVar("_T")
_Place = tuple[str, int, int]
_pilots: "WeakKeyDictionary[Examination, dict[Setting, Trials]]" = WeakKeyDictionary()


def bit_flips(
    subject: Subject,
    *,
    sites: SiteChoice = "*",
    target: str = ACTIVATIONS,
    bits: BitChoice = None,
    towards: ClassChoice = None,
) -> st.SearchStrategy[BitFlip]:
    """Flips at the matching sites, leaning towards those that end in one of the classes `towards`.

    They shrink towards earlier sites and lower indices.
    """
    return _places(subject, sites, target, bits, towards, FLIP).map(lambda place: BitFlip(*place))


def stuck_ats(
    subject: Subject,
    *,
    sites: SiteChoice = "*",
    target: str = ACTIVATIONS,
    bits: BitChoice = None,
    towards: ClassChoice = None,
    value: int | None = None,
) -> st.SearchStrategy[StuckAt]:
    """Bits stuck at `value`, or at either. They lean and shrink as flips do, and shrink towards a value of 1."""

    def stuck_at(bit_value: int) -> st.SearchStrategy[StuckAt]:
        places = _places(subject, sites, target, bits, towards, STUCK_AT_1 if bit_value else STUCK_AT_0)
        return places.map(lambda place: StuckAt(*place, bit_value))

    with _as_invalid_argument():
        values = [1, 0] if value is None else [check_integer("value", value, 0, 1)]
    return st.one_of([stuck_at(each) for each in values])


def samples(subject: Subject, *, classes: ClassChoice = None) -> st.SearchStrategy[int]:
    """The numbers of the samples that the model puts in `classes` without faults; all by default.

    They lean towards the samples nearest to another class, and shrink towards the first.
    """
    with subject.examiner.examined() as examination:
        every = np.arange(len(subject))
        outputs = examination.engine.forward_all(subject.samples)
        answers = clean_answers(examination.judge, outputs, every)
        damage = examination.judge.damage(answers, outputs)
        numbers = every[_is_among(subject, classes_of(examination.judge, answers), classes)]
    if not len(numbers):
        raise InvalidArgument(f"The model puts no sample into {classes!r}.")
    nearest = numbers[np.argsort(-damage[numbers], kind="stable")[: max(1, len(numbers) // 20)]]
    return st.sampled_from(numbers.tolist()) | st.sampled_from(sorted(nearest.tolist()))


@contextmanager
def _as_invalid_argument() -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        raise InvalidArgument(str(error)) from error


def _is_among(subject: Subject, found: Array, choice: ClassChoice) -> Mask:
    """Which of these class numbers are chosen."""
    if choice is None:
        return np.ones(len(found), bool)
    with _as_invalid_argument():
        return np.isin(found, subject.classes.numbers(choice))


def _places(
    subject: Subject, choice: SiteChoice, target: str, bits: BitChoice, towards: ClassChoice, kind: str
) -> st.SearchStrategy[_Place]:
    with subject.examiner.examined() as examination:
        with _as_invalid_argument():
            setting = Spec(sites=choice, target=target, bits=bits, fault=kind).setting_for(examination)
        known = _pilots.setdefault(examination, {})
        if setting not in known:
            known[setting] = pilot(examination, setting)
        trials = known[setting]
        failed = np.flatnonzero(trials.failed & _is_among(subject, trials.predicted, towards))
    sites = setting.sites
    allowed = setting.bits

    def among(rows: np.ndarray) -> st.SearchStrategy[_Place]:
        found = np.unique(np.column_stack([trials.site[rows], trials.index[rows], trials.bit[rows]]), axis=0)
        return st.sampled_from([(sites[site].name, index, bit) for site, index, bit in found.tolist()])

    anywhere = st.one_of(
        [
            st.tuples(st.just(site.name), st.integers(0, site.size - 1), st.sampled_from(own))
            for site, own in zip(sites, allowed, strict=True)
        ]
    )
    # The guided trials of least weight made the largest changes, which other samples may not survive.
    largest = among(np.argsort(trials.weight, kind="stable")[: max(1, len(trials) // 50)])
    # Each class gets the same chance, or the sinks would take nearly all.
    by_class = [among(failed[trials.predicted[failed] == c]) for c in np.unique(trials.predicted[failed])]
    harmful = _any_of(by_class) if by_class else largest
    return _any_of([anywhere, largest, *[harmful] * 8])


def _any_of(options: list[st.SearchStrategy[_T]]) -> st.SearchStrategy[_T]:
    """Unlike one_of, this neither flattens nor merges its options, so they keep their shares."""
    return st.integers(0, len(options) - 1).flatmap(options.__getitem__)
