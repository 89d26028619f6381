"""The Bayesian network of image I, fault site B and answer C.

The probability of an event is its share of the clean run, which is known exactly, plus what faults
bring into it, minus what they take out. Only those two flows are estimated from trials.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from ..errors import check_choice, check_integer
from .classes import ClassRef
from .evidence import DETECTED, Evidence
from .intervals import Estimate, Floats, Ints, Tally, proportion, weighted_sum

NO_FAULT = "none"
# Given samples' true classes and answers: the event that each falls into, or -1 for none.
Event = Callable[[Ints, Ints], NDArray[Any]]


@dataclass(frozen=True)
class Part:
    """One kind of fault: its trials, and the probability of each of its sites."""

    evidence: Evidence
    probabilities: Floats


@dataclass(frozen=True)
class Mass:
    """The probabilities of some events. The flows are proportional to `p`."""

    clean: Floats
    gained: Estimate
    lost: Estimate

    def at(self, scale: float) -> Estimate:
        columns = zip(self.gained, (self.lost.estimate, self.lost.upper, self.lost.lower), strict=True)
        return Estimate(*(np.clip(self.clean + scale * (gained - lost), 0, 1) for gained, lost in columns))


class Network:
    """Get one from `campaign.network(p)` or `combine`."""

    def __init__(
        self, parts: Sequence[Part], alpha: float, image_weights: ArrayLike | None = None, looks: int = 1
    ) -> None:
        self.parts, self._alpha, self._looks = tuple(parts), alpha, looks
        self._first = first = parts[0].evidence
        self.classes = first.classes
        self.prior = _prior(image_weights, len(first.clean))
        self.total = float(sum(part.probabilities.sum() for part in parts))
        if self.total > 1 + 1e-12:
            raise ValueError(f"The fault probabilities add up to {self.total:.3g}, which is more than 1.")

    @property
    def sites(self) -> list[str]:
        """The states of B other than "none". A site that two parts share gets their numbers."""
        names = [(name, n) for n, part in enumerate(self.parts) for name in part.evidence.site_index]
        uses = Counter(name for name, _ in names) + Counter([NO_FAULT])
        return [
            name if uses[name] == 1 else f"{name} ({n}: {self.parts[n].evidence.setting.fault})"
            for name, n in names
        ]

    def trustworthiness(self, against: str = "clean") -> pd.DataFrame:
        """P(I belongs to c | C = c) for each class; NaN for a class without samples."""
        return self.trust_curve(against)(1.0).frame(self.classes.index)

    def confusion(self, actual: ClassRef, predicted: ClassRef | None, against: str = "clean") -> pd.DataFrame:
        """P(C = predicted | I belongs to actual). `predicted=None` means any other class."""
        index = pd.Index([self.classes.labels[self.classes.number(actual)]], name="class")
        return self.confusion_curve(actual, predicted, against)(1.0).frame(index)

    def weakest(self, n: int, against: str = "clean") -> list[Any]:
        """The `n` least trustworthy classes among those with samples, worst first."""
        ranked = self.trustworthiness(against).dropna().sort_values(["estimate", "lower"], kind="stable")
        return list(ranked.index[: check_integer("n", n, 0)].tolist())

    def present(self, against: str) -> NDArray[np.bool_]:
        return np.bincount(self._first.truth(against), self.prior, len(self.classes)) > 0

    def trust_curve(self, against: str) -> Callable[[float], Estimate]:
        """Trustworthiness as a function of a factor on `p`."""
        size, absent = len(self.classes), ~self.present(against)
        # Against clean predictions, false answers drive the result, so they get most of the error budget.
        right_alpha, wrong_alpha = (0.1, 0.9) if against == "clean" else (0.125, 0.125)
        right = self.mass(lambda truth, c: np.where(c == truth, c, -1), size, against, right_alpha)
        wrong = self.mass(lambda truth, c: np.where(c != truth, c, -1), size, against, wrong_alpha)

        def curve(scale: float) -> Estimate:
            good, bad = right.at(scale), wrong.at(scale)
            values = Estimate(
                self._share(good.estimate, bad.estimate, against).estimate,
                self._share(good.lower, bad.upper, against).lower,
                self._share(good.upper, bad.lower, against).upper,
            )
            return Estimate(*(np.where(absent, np.nan, column) for column in values))

        return curve

    def confusion_curve(
        self, actual: ClassRef, predicted: ClassRef | None, against: str
    ) -> Callable[[float], Estimate]:
        """A confusion's probability as a function of a factor on `p`."""
        source = self.classes.number(actual)
        target = None if predicted is None else self.classes.number(predicted)

        def event(truth: Ints, answer: Ints) -> NDArray[Any]:
            hit = (answer != source) & (answer != DETECTED) if target is None else answer == target
            return np.where((truth == source) & hit, 0, -1)

        mass = self.mass(event, 1, against, 1.0 if against == "clean" else 0.25)
        whole = self.prior[self._first.truth(against) == source].sum()

        def curve(scale: float) -> Estimate:
            parts = (np.minimum(column, whole) for column in mass.at(scale))
            shares = (self._share(part, whole - part, against)[i] for i, part in enumerate(parts))
            return Estimate(*(column if whole else column * np.nan for column in shares))

        return curve

    def _share(self, part: Floats, rest: Floats, against: str) -> Estimate:
        """part / (part + rest). Labelled images are a sample of the world, which widens the bounds."""
        if against == "labels":
            images = 1 / np.square(self.prior).sum()
            return proportion(part * images, (part + rest) * images, self._alpha / 2)
        with np.errstate(invalid="ignore"):
            ratio = part / (part + rest)
        return Estimate(ratio, np.nan_to_num(ratio, nan=0), np.nan_to_num(ratio, nan=1))

    def mass(self, event: Event, size: int, against: str, alpha_share: float) -> Mass:
        truth, clean = self._first.truth(against), self._first.clean
        start = event(truth, clean)
        base = np.bincount(start[start >= 0], self.prior[start >= 0], size).astype(float)
        gained = lost = Tally(np.zeros(size), np.zeros(size))
        for part in self.parts:
            changed = part.evidence.changed
            weight = changed.weight * part.probabilities[changed.site] * self._relative_prior[changed.sample]
            before, after = start[changed.sample], event(truth[changed.sample], changed.answer)
            enter, leave = (after != before) & (after >= 0), (after != before) & (before >= 0)
            gained += Tally.of(after[enter], weight[enter], size)
            lost += Tally.of(before[leave], weight[leave], size)
        trials = sum(len(part.evidence.trials) for part in self.parts)
        cap = max((p.evidence.caps * p.probabilities).max() for p in self.parts) * self._relative_prior.max()
        alpha = self._alpha * alpha_share / self._looks
        # Where a sample belongs to its clean answer, faults can only move it one way.
        can_gain = against != "clean" or not base.any()
        return Mass(
            base,
            self._flow(gained, trials, cap * can_gain, alpha, 1 - base),
            self._flow(lost, trials, cap, alpha, base),
        )

    def _flow(self, tally: Tally, trials: int, cap: float, alpha: float, room: Floats) -> Estimate:
        return Estimate(*(np.minimum(x, self.total * room) for x in weighted_sum(tally, trials, cap, alpha)))

    @property
    def _relative_prior(self) -> Floats:
        return self.prior * len(self.prior)

    def error_probability(self, sample: int, site: str) -> pd.DataFrame:
        """P(C differs from the clean answer | I = sample, B = site). NaN where no trial was there."""
        check_choice("site", site, self.sites)
        check_integer("The sample", sample, 0, len(self.prior) - 1)
        places = [(part.evidence, n) for part in self.parts for n in range(len(part.probabilities))]
        evidence, number = places[self.sites.index(site)]
        here = (evidence.trials.sample == sample) & (evidence.trials.site == number)
        rate = evidence.failure_share(here[:, None].astype(np.int8), 2, self._alpha)
        return rate.frame([None, site]).iloc[1:].rename_axis("site")

    def locate(self, predicted: ClassRef, *, wrong: bool = False) -> pd.DataFrame:
        """P(B | C = predicted), likeliest first. With `wrong`, given also that a fault caused the answer."""
        answer, alpha = self.classes.number(predicted), self._alpha / (2 * len(self.sites))
        base = 0.0 if wrong else self.prior[self._first.clean == answer].sum()
        masses = [np.full((3, 1), (1 - self.total) * base)]
        for part in self.parts:
            evidence, changed = part.evidence, part.evidence.changed
            weight, caps = changed.weight * self._relative_prior[changed.sample], evidence.caps
            gained, lost = (
                weighted_sum(
                    Tally.of(changed.site[rows], weight[rows], len(caps)),
                    evidence.counts,
                    caps * self._relative_prior.max(),
                    alpha,
                )
                for rows in (changed.answer == answer, (changed.clean == answer) & (not wrong))
            )
            masses.append(np.array(Mass(np.full(1, base), gained, lost).at(1.0)) * part.probabilities)
        own, lower, upper = np.concatenate(masses, axis=1)
        with np.errstate(invalid="ignore"):
            shares = Estimate(
                own / own.sum(),
                np.nan_to_num(lower / (lower + upper.sum() - upper), nan=0),
                np.nan_to_num(upper / (upper + lower.sum() - lower), nan=0),
            )
        table = shares.frame(pd.Index([NO_FAULT, *self.sites], name="site"))
        return table.sort_values("estimate", ascending=False, kind="stable")

    def to_pgmpy(self) -> Any:
        """The network as a pgmpy model with the variables "I", "B" and "C"."""
        from .export import to_pgmpy

        return to_pgmpy(self.parts, self.prior, [NO_FAULT, *self.sites])


def combine(*networks: Network) -> Network:
    """Join several kinds of fault on one model and data set. An inference meets at most one of them."""
    if not networks:
        raise ValueError("combine needs at least one network.")
    first = networks[0]
    for other in networks[1:]:
        ours, theirs = first.parts[0].evidence, other.parts[0].evidence
        same = all(ours.provenance.get(key) == theirs.provenance.get(key) for key in ("weights", "data"))
        if not (
            same and np.array_equal(ours.clean, theirs.clean) and np.array_equal(first.prior, other.prior)
        ):
            raise ValueError("Networks can be combined only for the same model, data and image weights.")
    parts = [part for network in networks for part in network.parts]
    return Network(parts, min(network._alpha for network in networks), first.prior)


def _prior(image_weights: ArrayLike | None, count: int) -> Floats:
    weights = np.ones(count) if image_weights is None else np.asarray(image_weights, float)
    if weights.shape != (count,) or not (np.isfinite(weights).all() and weights.min() >= 0 and weights.any()):
        raise ValueError(f"image_weights needs {count} numbers, none negative and not all zero.")
    return np.asarray(weights / weights.sum())
