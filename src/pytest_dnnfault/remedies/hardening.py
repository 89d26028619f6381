"""Holds activations to the ranges that clean data gives them."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from numbers import Real
from typing import Any

from ..backends.bounds import BOUND, MONITOR, Bound, Place, Range
from ..backends.protocol import Rewriting
from ..data.reading import read_samples
from ..data.samples import Batch, Samples
from ..errors import listing
from ..faults.sites import ACTIVATIONS, SiteChoice, select_sites
from ..subject.examination import Examination
from ..subject.subject import Subject
from ..tasks.classification import Classification
from ..tasks.multi_label import MultiLabel
from ..tasks.segmentation import Segmentation
from ..tasks.tokens import Tokens
from .calibration import HeldElsewhere, batches_within, ranges_in, rewriting_of
from .confirming import confirm_answers, confirm_copy, confirm_flag
from .placing import Placing, Spot

_MARGIN = 1.0
# A clean value outside the range costs a monitor the whole answer, and a bound only that value.
_MONITOR_MARGIN = 2.0
# An end of a range that lies near zero is widened as if it were this share of the other.
_LEAST_END = 1 / 4
# Bounds exclude their ends, which must survive rounding to bfloat16.
_LEAST_MARGIN = 1 / 64
# One fault in a weight spoils one value of a vector, and one before a dense layer half of them or more.
_REPAIRED_SHARE = 1 / 8
_FEWEST_SCORES = 3
_CONFIRMING_SAMPLES = 32


def harden(
    subject: Subject,
    calibration: Any,
    *,
    sites: SiteChoice | None = None,
    margin: float | None = None,
    monitor: bool = False,
) -> Subject:
    """A subject on the same data, whose model is a copy that zeroes values outside their usual range, and NaN.

    The copy is confirmed to give the original's scores on the calibration data, and at least 99% of its answers on
    the subject's. It needs only its framework to be saved, loaded and run.

    Args:
        subject: The model to harden, with the data and options that the result keeps.
        calibration: Clean data, other than the subject's, in any form that Subject takes. Or a `Federation`, whose
            clients find the ranges on their own data.
        sites: The layers that bounds follow, as names or globs. By default, one comes before each operation that
            mixes values, and after the class scores.
        margin: Each range is widened by this share of its own ends: by default 1, and 2 for a monitor.
        monitor: Flag the inference instead, with NaN in its output. Campaigns count such faults as detected.
    """
    if margin is None:
        margin = _MONITOR_MARGIN if monitor else _MARGIN
    if not isinstance(margin, Real) or not 0 <= margin < math.inf:
        raise ValueError(f"margin must be 0 or more, not {margin!r}.")
    rewriting = rewriting_of(subject)
    samples = None if isinstance(calibration, HeldElsewhere) else _inputs_of(calibration, subject)
    with subject.examiner.examined() as examination:
        engine = examination.engine
        spots = _spots(examination, rewriting, sites, monitor)
        places = [spot.place for spot in spots]
        if samples is None:
            ranges = calibration._ranges(subject, places)
        else:
            ranges = ranges_in(examination, rewriting, samples.batches(engine.batch_size), places)
        bounds = {
            spot.place: _bound(examination, spot, ranges[spot.place], margin, monitor)
            for spot in _usable(
                spots, ranges, were_chosen=sites is not None, has_graph=engine.adapter.graph is not None
            )
        }
        if samples is None:
            untouched = partial(iter, _untouched_samples(examination, subject, bounds))
        else:
            untouched = partial(samples.batches, engine.batch_size)
        failures = []
        for copy in rewriting.bounded(engine.adapter, bounds):
            hardened = subject.with_model(
                copy.model, name=f"{subject.name}, {'monitored' if monitor else 'hardened'}"
            )
            try:
                confirm_copy(engine, hardened, copy, untouched())
            except ValueError as error:
                failures.append(error)
                continue
            if monitor:
                confirm_flag(hardened)
            confirm_answers(subject, hardened)
            return hardened
    raise failures[0]


def _inputs_of(calibration: Any, subject: Subject) -> Samples:
    if isinstance(calibration, Subject):
        return calibration.samples
    inputs = len(subject.samples.take([0]).arrays)
    if isinstance(calibration, tuple) and len(calibration) == inputs + 1:
        # The last part holds labels, which calibration does not need.
        calibration = calibration[:-1]
    return read_samples(calibration, None, subject.model, class_labels=False)


def _untouched_samples(
    examination: Examination, subject: Subject, bounds: Mapping[Place, Bound]
) -> list[Batch]:
    """Where the calibration data is out of reach, some of the subject's own confirm the copy."""
    singles = (
        subject.samples.take([number]) for number in subject.samples.evenly_spaced(_CONFIRMING_SAMPLES)
    )
    untouched = batches_within(examination, rewriting_of(subject), singles, bounds)
    if not untouched:
        raise ValueError(
            "The subject's samples leave the ranges of the clients' data. Prepare both alike, or raise margin."
        )
    return untouched


def _spots(
    examination: Examination, rewriting: Rewriting, choice: SiteChoice | None, monitor: bool
) -> list[Spot]:
    engine = examination.engine
    if any(site.kind in (BOUND, MONITOR) for site in engine.sites):
        raise ValueError("The model has bounds already. Harden the one that it was made from.")
    if monitor and examination.decodes_itself:
        raise ValueError(
            "The model decodes its own boxes, which would drop the monitor's flag. Monitor the part that gives "
            "the raw outputs, under Detection(decode), or harden this one without a monitor."
        )
    placing = Placing(engine, partial(rewriting.is_layer, engine.adapter))
    if choice is not None:
        return placing.chosen(select_sites(engine.sites, choice, ACTIVATIONS))
    spots = placing.usual(
        with_output=monitor or _gives_scores(examination),
        with_maxima=monitor and rewriting.maxima_drop_nan,
    )
    stored = [site for site in engine.sites if site.target == ACTIVATIONS and not site.by_name_only]
    if not spots and not all(site.format.mantissa_bits for site in stored):
        raise ValueError(
            "The model's activations are integers, which their format already holds to their range. "
            "Only floats can be bounded."
        )
    if not spots:
        raise ValueError("The model has no layer that a bound would help at. Name layers with sites=.")
    return spots


def _gives_scores(examination: Examination) -> bool:
    """Whether the output holds scores of classes, of which one can be dropped without harm."""
    task = examination.definition.task
    has_several = examination.engine.probe_outputs[0].size >= _FEWEST_SCORES
    return has_several and isinstance(task, Classification | MultiLabel | Segmentation | Tokens)


def _usable(
    spots: Sequence[Spot], ranges: Mapping[Place, Range], *, were_chosen: bool, has_graph: bool
) -> list[Spot]:
    """A mask fills a tensor with infinity or the largest number, and zeros alone tell no range."""
    unseen = [spot.place.site for spot in spots if spot.place not in ranges]
    # Only a model without a graph can take another path. In any other, a bound could not reach these values.
    if unseen and (were_chosen or not has_graph):
        raise ValueError(
            f"No calibration sample passes through {listing(unseen)} as a plain tensor. Add one that does, or "
            "choose other sites=."
        )
    seen = [spot for spot in spots if spot.place in ranges]
    usable = [spot for spot in seen if 0 < max(map(abs, ranges[spot.place])) < spot.site.format.largest]
    if not usable or (were_chosen and len(usable) < len(seen)):
        names = [spot.place.site for spot in seen if spot not in usable]
        raise ValueError(f"On the calibration data, {listing(names)} holds infinity, or nothing but zeros.")
    return usable


def _bound(examination: Examination, spot: Spot, seen: Range, margin: float, monitor: bool) -> Bound:
    low, high = _with_margin(seen, max(margin, _LEAST_MARGIN), spot.site.format.largest)
    if monitor:
        return Bound(low, high, fill=math.inf if spot.feeds_maximum else math.nan)
    shape = spot.site.shape
    # Zero could be the best score, as among a language model's.
    is_scores = spot.is_output and _gives_scores(examination)
    fill = seen[0] if is_scores else 0.0
    if spot.in_head:
        length = max(shape)
    elif is_scores and examination.judge.class_count in shape:
        length = examination.judge.class_count
    else:
        return Bound(low, high, fill)
    axis = -1 if spot.place.before else -1 - shape[::-1].index(length)
    return Bound(low, high, fill, axis, most=max(int(_REPAIRED_SHARE * length), 1))


def _with_margin(seen: Range, margin: float, largest: float) -> Range:
    """As far as the site's type can hold it."""
    low, high = seen
    least = _LEAST_END * max(abs(low), abs(high))
    low -= margin * max(abs(low), least)
    high += margin * max(abs(high), least)
    return max(-largest, low), min(largest, high)
