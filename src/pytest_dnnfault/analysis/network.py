"""The Bayesian network of image I, fault site B and answer C.

The probability of an event is its share of the clean run, which is known exactly, plus what faults
bring into it, minus what they take out. Only those two flows are estimated from trials.

For example, a tenth of the samples are answered "stop", and an inference meets a fault with probability
1e-20. In trials over all samples, 0.002 of the faults turn another answer into "stop", and 0.005 turn a
"stop" into something else. Then

    wrong = P(C = stop, I is not) = 0   + 1e-20 * 0.002
    right = P(C = stop, I is)     = 0.1 - 1e-20 * 0.005
    risk  = wrong / (wrong + right) = 2e-22

In the code, the three terms of each line are a `Mass`, and the risk at any multiple of 1e-20 is a `Curve`.

Under class sets, "C = stop" reads "the answer holds a stop". It is wrong if the trial gained one, be that a
second one, and otherwise right. A trial can then be in the flows of several classes, but is once in each.

Invariants:

- An inference meets at most one fault, whatever its image. So the states of B exclude each other, their
  probabilities add up to 1, and the flows of all sites and parts add up. B depends on I only through the
  image's shape, and the trials' weights allow for that.
- All parts have the same samples, classes and clean answers. `combine` checks it, and the rest reads them
  from the first part.
- Only a trial that changed the answer is in a flow. No flow exceeds the chance of a fault times the share
  of the samples that could move that way.
- Flows and their bounds are proportional to `p`, so they are worked out once and scaled for any other `p`.
- Small probabilities are never found by subtracting from 1, where they would round to nothing.
- Each row's interval misses with a chance of at most `alpha`, which the bounds behind it share.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from ..columns import Floats, Mask
from ..errors import check_choice, check_integer
from .changes import ByClass, Changed
from .classes import ClassRef
from .confusions import confused
from .evidence import Evidence
from .export import to_pgmpy
from .intervals import Estimate, Tally, proportion, share, share_of_bounded, sums_by_group, weighted_sum
from .probability import CERTAIN, Part

NO_FAULT = "none"
# An estimate as a function of a factor on `p`.
Curve = Callable[[float], Estimate]

# The bounds behind a result share its chance of a miss. Against clean answers, false answers drive a
# risk, so their flow gets most of it. Against labels, half goes to the choice of images, and the flows
# in and out of each event share the rest.
_FALSE_ANSWERS_SHARE = 0.9
_IMAGES_SHARE = 0.5
# In and out.
_FLOWS_PER_EVENT = 2
_LABELLED_FLOWS_SHARE = (1 - _IMAGES_SHARE) / _FLOWS_PER_EVENT


@dataclass(frozen=True)
class Mass:
    """The probabilities of some events: without faults, and the flows that faults cause."""

    clean: Floats
    gained: Estimate
    lost: Estimate

    def at(self, scale: float) -> Estimate:
        """The probabilities when `p` is multiplied by `scale`."""
        change = self.gained.minus(self.lost).times(scale)
        return Estimate(*(np.clip(self.clean + column, 0, 1) for column in change))


@dataclass(frozen=True)
class _Flows:
    """The trials that enter some numbered events, and those that leave them."""

    entering: ByClass
    leaving: ByClass


@dataclass(frozen=True)
class _AnswerFlows:
    """The flows of each class's right answers, and those of its wrong ones."""

    right: _Flows
    wrong: _Flows


class BayesianNetwork:
    """The estimates of a `Network`, from trials alone.

    Args:
        parts: One for each kind of fault, all on the same model and data.
        alpha: The chance that an interval misses the truth: one minus the confidence.
        image_weights: How often each sample occurs, on any scale. By default all occur equally often.
        looks: How many times a gate may judge the growing trials. They share `alpha`.

    Attributes:
        total: The probability that an inference meets any fault.
        highest: That probability on the sample where it is highest.
        prior: The probability of each sample.
    """

    def __init__(
        self, parts: Sequence[Part], alpha: float, image_weights: ArrayLike | None = None, looks: int = 1
    ) -> None:
        self.parts = tuple(parts)
        self._alpha = alpha
        self._looks = looks
        self._first = parts[0].evidence
        self.classes = self._first.classes
        self.prior = _prior(image_weights, len(self._first.clean))
        # Trials stand for all samples equally, so each is weighed by how much likelier its sample is.
        self._relative_prior = self.prior * len(self.prior)
        self._totals = reduce(np.add, [part.totals for part in parts])
        self.highest = float(self._totals.max())
        self.total = self.highest if len(self._totals) == 1 else float(self._totals @ self.prior)
        if self.highest > CERTAIN:
            raise ValueError(f"The fault probabilities add up to {self.highest:.3g}, which is more than 1.")

    @property
    def sites(self) -> list[str]:
        """The states of B other than "none". A site that two parts share gets their numbers."""
        names = [(name, n) for n, part in enumerate(self.parts) for name in part.evidence.site_index]
        uses = Counter(name for name, _ in names) + Counter([NO_FAULT])
        return [
            name if uses[name] == 1 else f"{name} ({n}: {self.parts[n].evidence.setting.fault})"
            for name, n in names
        ]

    def risk(self, against: str = "clean") -> pd.DataFrame:
        """P(I does not belong to c | C = c) for each class; NaN for a class without samples.

        This is one minus trustworthiness, and keeps its digits at any `p`. Under class sets: of the inferences
        whose answer holds the class, the share with a ghost of it.

        Args:
            against: A sample belongs to its fault-free answer ("clean"), or to its label ("labels").
        """
        return self.risk_curve(against)(1.0).frame(self.classes.index)

    def trustworthiness(self, against: str = "clean") -> pd.DataFrame:
        """P(I belongs to c | C = c) for each class; NaN for a class without samples.

        Args:
            against: As for `risk`.
        """
        return self.risk_curve(against)(1.0).complement().frame(self.classes.index)

    def confusion(self, actual: ClassRef, predicted: ClassRef | None, against: str = "clean") -> pd.DataFrame:
        """P(C = predicted | I belongs to actual).

        Under class sets: the chance that a sample with `actual` loses one, and with `predicted` also gains that.

        Args:
            actual: The sample's class, by name or number.
            predicted: The answer, or None for any other class.
            against: As for `risk`.
        """
        index = self.classes.index[[self.classes.number(actual)]]
        return self.confusion_curve(actual, predicted, against)(1.0).frame(index)

    def weakest(self, n: int, against: str = "clean") -> list[Any]:
        """The classes with the highest risk among those with samples, worst first.

        Args:
            n: How many classes.
            against: As for `risk`.
        """
        ranked = (
            self.risk(against).dropna().sort_values(["estimate", "upper"], ascending=False, kind="stable")
        )
        return list(ranked.index[: check_integer("n", n, 0)].tolist())

    def present(self, against: str) -> Mask:
        """Whether each class has a sample that can occur.

        Args:
            against: As for `risk`.
        """
        members = self._first.members(against)
        return np.bincount(members.number, self.prior[members.row], len(self.classes)) > 0

    def risk_curve(self, against: str) -> Curve:
        """Each class's risk as a function of a factor on `p`. At a factor of 1 it has the figures of `risk`.

        Args:
            against: As for `risk`.
        """
        present = self.present(against)
        if against == "clean":
            wrong_share = _FALSE_ANSWERS_SHARE
            right_share = 1 - _FALSE_ANSWERS_SHARE
        else:
            wrong_share = _LABELLED_FLOWS_SHARE / 2
            right_share = _LABELLED_FLOWS_SHARE / 2

        held = self._first.held
        is_right = self._first.held_rightly(against)
        priors = self.prior[held.row]
        flows = [_answer_flows(part.evidence, against, present) for part in self.parts]
        right = self._mass(
            np.bincount(held.number, priors * is_right, len(present)).astype(float),
            [each.right for each in flows],
            against,
            right_share,
        )
        wrong = self._mass(
            np.bincount(held.number, priors * ~is_right, len(present)).astype(float),
            [each.wrong for each in flows],
            against,
            wrong_share,
        )

        def curve(scale: float) -> Estimate:
            # Any image could be answered with any class.
            return self._share(wrong.at(scale), right.at(scale), against, self.prior.max()).only(present)

        return curve

    def confusion_curve(self, actual: ClassRef, predicted: ClassRef | None, against: str) -> Curve:
        """The figures of `confusion` as a function of a factor on `p`.

        Args:
            actual: The sample's class, by name or number.
            predicted: The answer, or None for any other class.
            against: As for `risk`.
        """
        source = self.classes.number(actual)
        target = None if predicted is None else self.classes.number(predicted)

        members = self._first.members(against)
        source_prior = self.prior[members.row[members.number == source]]
        if not source_prior.any():
            return lambda _: _exactly(np.nan)
        found = [confused(part.evidence, (source, target), against) for part in self.parts]
        clean = np.array([self.prior[found[0].samples].sum()])
        flows = [_Flows(_as_one_event(each.entering), _as_one_event(each.leaving)) for each in found]
        alpha_share = 1.0 if against == "clean" else _LABELLED_FLOWS_SHARE
        mass = self._mass(clean, flows, against, alpha_share)

        def curve(scale: float) -> Estimate:
            hits = mass.at(scale).at_most(source_prior.sum())
            rest = _exactly(source_prior.sum()).minus(hits)
            return self._share(hits, rest, against, source_prior.max())

        return curve

    def _share(self, hits: Estimate, rest: Estimate, against: str, heaviest: float) -> Estimate:
        """hits / (hits + rest). Labelled images are a sample of the world, which widens the bounds.

        An image that was not seen could weigh as much as the `heaviest`, so images count in units of that.
        """
        shares = share_of_bounded(hits, rest)
        if against == "clean":
            return shares

        def over_images(own: Floats, other: Floats) -> Estimate:
            return proportion(own / heaviest, (own + other) / heaviest, self._alpha * _IMAGES_SHARE)

        lower = over_images(hits.lower, rest.upper).lower
        upper = over_images(hits.upper, rest.lower).upper
        return Estimate(shares.estimate, lower, upper)

    def _mass(self, clean: Floats, flows: Sequence[_Flows], against: str, alpha_share: float) -> Mass:
        """Of events with these `clean` probabilities, and each part's flows. A flow misses with `alpha_share`."""
        # Where a sample belongs to its clean answer, an event holds either right answers or wrong ones.
        # Faults then move it only one way, and the other flow is known to be zero.
        room = np.maximum(1 - clean, 0)
        if against == "clean" and clean.any():
            room = np.zeros(len(clean))

        # Campaigns with one seed draw related trials, so each part is bounded by itself.
        alpha = self._alpha * alpha_share / self._looks / len(self.parts)
        gained = []
        lost = []
        for part, own in zip(self.parts, flows, strict=True):
            gained.append(self._flow(part, own.entering, room, alpha))
            lost.append(self._flow(part, own.leaving, clean, alpha))
        return Mass(clean, reduce(Estimate.plus, gained), reduce(Estimate.plus, lost))

    def _flow(self, part: Part, moved: ByClass, room: Floats, alpha: float) -> Estimate:
        """The probability of some trials, by event. `room` is that of the samples that could move."""
        if not room.any():
            return _exactly(0.0, len(room))
        evidence = part.evidence
        chances = part.probabilities[moved.site] * self._relative_prior[moved.sample]
        # The most that one trial could have added, which bounds what no trial has seen.
        cap = (evidence.caps * part.probabilities).max() * self._relative_prior.max()
        trials = evidence.counts[part.probabilities > 0].sum()
        sums = sums_by_group(moved.number, moved.weight * chances, len(room), cap, trials, alpha)
        return sums.at_most(part.totals.max() * room)

    def error_probability(self, sample: int, site: str) -> pd.DataFrame:
        """P(the trial fails | I = sample, B = site). NaN where no trial was there.

        Args:
            sample: The sample's position in the data.
            site: One of `sites`.
        """
        check_choice("site", site, self.sites)
        check_integer("The sample", sample, 0, len(self.prior) - 1)
        places = [(part.evidence, n) for part in self.parts for n in range(len(part.probabilities))]
        evidence, number = places[self.sites.index(site)]
        rows = np.flatnonzero((evidence.trials.sample == sample) & (evidence.trials.site == number))
        failed = np.isin(rows, evidence.failures.row)
        by_outcome = Tally.of(failed.astype(np.int64), evidence.weights(rows), 2, evidence.caps[number])
        harmless = by_outcome[:1]
        harmful = by_outcome[1:]
        return share(harmful, harmless, self._alpha).frame(pd.Index([site], name="site"))

    def locate(self, predicted: ClassRef, *, wrong: bool = False) -> pd.DataFrame:
        """P(B | C = predicted), likeliest first.

        Args:
            predicted: The answer, or a class that it holds, by name or number.
            wrong: Given also that a fault caused the answer, or added a ghost of the class.
        """
        answer = self.classes.number(predicted)
        # Each row's bounds rest on both flows of every site.
        alpha = self._alpha / (_FLOWS_PER_EVENT * len(self.sites))
        held = self._first.held
        # The priors of the samples that have the answer without a fault, and 0 for the others.
        priors = np.zeros(len(self.prior))
        if not wrong:
            rows = held.row[held.number == answer]
            priors[rows] = self.prior[rows]
        # P(B = b, C = predicted), for "none" and then for each site.
        masses = [_exactly((np.maximum(1 - self._totals, 0) * priors).sum())]
        for part in self.parts:
            changes = part.evidence.changes
            entering = changes.gains if wrong else changes.arrivals
            clean = part.together_with(priors)
            gained = self._site_flows(part, entering.of_class(answer), alpha)
            lost = self._site_flows(part, changes.departures.of_class(answer), alpha).at_most(clean)
            masses.append(Mass(clean, gained, lost).at(1.0).at_most(part.together_with(self.prior)))
        joint = Estimate(*np.concatenate(masses, axis=1))
        shares = share_of_bounded(joint, joint.others())
        # A state that cannot have led to the answer has no share, even when no other was seen to.
        shares.upper[joint.upper == 0] = 0
        table = shares.frame(pd.Index([NO_FAULT, *self.sites], name="site"))
        return table.sort_values("estimate", ascending=False, kind="stable")

    def _site_flows(self, part: Part, changed: Changed, alpha: float) -> Estimate:
        """The probability of these trials, at each site."""
        evidence = part.evidence
        weights = changed.weight * self._relative_prior[changed.sample]
        caps = evidence.caps * self._relative_prior.max()
        tally = Tally.of(changed.site, weights, len(caps), caps)
        return weighted_sum(tally, evidence.counts, alpha).times(part.probabilities)

    def to_pgmpy(self) -> Any:
        """The network as a pgmpy model with the variables "I", "B" and "C". C must be one class."""
        self._first.require_one_class("The variable C of a pgmpy model")
        return to_pgmpy(self.parts, self.prior, [NO_FAULT, *self.sites])


def _answer_flows(evidence: Evidence, against: str, present: Mask) -> _AnswerFlows:
    """Only the `present` classes have a risk, so the others, most of a vocabulary, are left out."""
    changes = evidence.changes
    gains = changes.gains[present[changes.gains.number]]
    spoilings = changes.spoilings
    if against == "clean":
        return _AnswerFlows(right=_Flows(gains[:0], spoilings), wrong=_Flows(gains, spoilings[:0]))
    labels = evidence.required_labels()
    mended = labels[gains.sample] == gains.number
    was_right = labels[spoilings.sample] == spoilings.number
    return _AnswerFlows(
        right=_Flows(gains[mended], spoilings[was_right]), wrong=_Flows(gains[~mended], spoilings[~was_right])
    )


def _as_one_event(trials: Changed) -> ByClass:
    return trials.with_classes(np.zeros(len(trials), np.int64))


def _exactly(value: float, size: int = 1) -> Estimate:
    """So many copies of a figure that is known, and so equals both its bounds."""
    return Estimate(np.full(size, value), np.full(size, value), np.full(size, value))


def _prior(image_weights: ArrayLike | None, count: int) -> Floats:
    weights = np.ones(count) if image_weights is None else np.asarray(image_weights, float)
    if weights.shape != (count,) or not (np.isfinite(weights).all() and weights.min() >= 0 and weights.any()):
        raise ValueError(f"image_weights needs {count} numbers, none negative and not all zero.")
    return np.asarray(weights / weights.sum())
