"""A campaign's trials, with all that is needed to interpret them."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ..class_sets import HeldClasses, is_packed, lost_and_gained
from ..columns import Array, Floats, Ints, Mask
from ..errors import check_choice
from ..faults.kinds import fault_source
from ..faults.sites import Site
from ..quality import Quality
from .changes import Changed, Changes
from .classes import Classes, required_classes
from .intervals import Estimate, Tally, alpha_of, share, signed_sum, weighted_sum
from .sizes import Sizes
from .strata import Credits, credits_of
from .trials import Trials

CLASSIFICATION = "classification"
# How a model's clean answers can say nothing. Saved campaigns hold these words.
NOTHING_FOUND = "nothing found"
ONE_ANSWER = "one answer"
# What a hardened model has. Saved campaigns hold these words too.
BOUNDS = "bounds"
MONITOR = "monitor"
# `precision` ends a campaign by its overall failure rate. As stages double, luck picks between two of them,
# so that rate's interval allows for two looks.
PRECISION_LOOKS = 2


@dataclass(frozen=True)
class Setting:
    """What a campaign asked. `bits` has each site's selected bits.

    `weight_cap` is the largest weight that a trial could have had, or 0 when the trials are exhaustive.
    `coverage` is the share of the model's bits of this target that the sites and bits cover.
    `uncovered` names what the model stores of this target but no fault can strike.
    `task` is None when nothing told what the model's output means. `task_title` names it with its options.
    `sizes` is None unless a site's size differs from sample to sample. `sites` then has each at its largest.
    `defence` is BOUNDS or MONITOR for a model that `harden` made.
    """

    sites: tuple[Site, ...]
    bits: tuple[tuple[int, ...], ...]
    fault: str
    bits_per_fault: int
    faults_per_trial: int
    sampling: str
    weight_cap: float
    seed: int
    nonfinite: str
    confidence: float
    coverage: float
    uncovered: tuple[str, ...] = ()
    task: str | None = CLASSIFICATION
    task_title: str = "Classification()"
    sizes: Sizes | None = None
    defence: str | None = None

    @property
    def target(self) -> str:
        """Whether the sites are activations or weights."""
        return self.sites[0].target

    @property
    def detects_nonfinite(self) -> bool:
        """Whether NaN or infinity in an output is noticed. That is how a monitor flags an inference."""
        return self.nonfinite == "detected" or self.defence == MONITOR

    @property
    def stored_bits(self) -> Floats:
        """How many selected bits each site stores, on average over the samples."""
        if self.sizes is None:
            return self.bits_by_shape[:, 0].astype(float)
        return self.sizes.mean_of(self.bits_by_shape)

    @property
    def bits_by_shape(self) -> Ints:
        """How many selected bits each site stores, in a column for each shape. Without `sizes` there is one."""
        bit_counts = np.array([[len(bits)] for bits in self.bits])
        if self.sizes is None:
            return np.asarray(np.array([[site.size] for site in self.sites]) * bit_counts)
        return np.asarray(self.sizes.table * bit_counts)

    @property
    def shape_of(self) -> Ints:
        """Each sample's column in such a table. Without `sizes`, one entry stands for all samples."""
        return np.zeros(1, np.int64) if self.sizes is None else self.sizes.shapes

    def common_to(self, samples: Ints) -> "Setting":
        """With only the sites and the indices that all these samples have."""
        if self.sizes is None:
            return self
        smallest = self.sizes.table[:, np.unique(self.shape_of[samples])].min(1)
        kept = np.flatnonzero(smallest)
        return replace(
            self,
            sites=tuple(replace(self.sites[number], shape=(int(smallest[number]),)) for number in kept),
            bits=tuple(self.bits[number] for number in kept),
            sizes=None,
        )

    @property
    def bit_shares(self) -> Floats:
        """Each site's chance of being the one hit, when every selected stored bit has the same chance."""
        return np.asarray(self.stored_bits / self.stored_bits.sum())


@dataclass(frozen=True)
class Evidence:
    """All that estimates and gates read.

    Attributes:
        clean: Each sample's clean class, or under class sets its packed `HeldClasses`.
        looks: How many times a gate may examine growing evidence. Its confidence allows for them all.
        monotony: Outside classification: NOTHING_FOUND or ONE_ANSWER, if the clean answers are such.
        exposure: By site and shape, how likely a sample is to meet a fault. By default that follows its size.
        quality: Outside classification: the task's measure of the clean answers, if there are labels.
    """

    setting: Setting
    known_classes: Classes | None
    clean: Array
    labels: Ints | None
    trials: Trials
    looks: int = 1
    provenance: dict[str, Any] = field(default_factory=dict)
    monotony: str | None = None
    exposure: Floats | None = None
    quality: Quality | None = None

    @property
    def classes(self) -> Classes:
        """Raises under a task that has none, and so does every estimate that needs them."""
        return required_classes(self.known_classes)

    @property
    def has_class_sets(self) -> bool:
        """Whether an answer holds any number of classes."""
        return is_packed(self.clean)

    @property
    def gives_one_class(self) -> bool:
        """Whether an answer is one class."""
        return self.known_classes is not None and not self.has_class_sets

    def require_one_class(self, what: str) -> None:
        """Refuse `what` under any other task."""
        if not self.gives_one_class:
            raise ValueError(
                f"{what} needs one class for each sample, which {self.setting.task_title} does not give. "
                "Its trials are judged against the fault-free answers."
            )

    @property
    def site_index(self) -> pd.Index:
        """The sites' names."""
        return pd.Index([site.name for site in self.setting.sites], name="site")

    def alpha(self, confidence: float | None) -> float:
        """The chance of a miss at this confidence, or at the campaign's."""
        return alpha_of(self.setting.confidence if confidence is None else confidence)

    def members(self, against: str) -> HeldClasses:
        """The classes that each sample belongs to."""
        check_against(against)
        if against == "clean":
            return self.held
        self.require_one_class('against="labels"')
        return HeldClasses.of(self.required_labels())

    @cached_property
    def held(self) -> HeldClasses:
        """The classes in each sample's clean answer."""
        return HeldClasses.of(self.clean)

    def held_rightly(self, against: str) -> Mask:
        """For each entry of `held`, whether the sample belongs to that class."""
        return np.asarray(self.held.number == self.members(against).number)

    def required_labels(self) -> Ints:
        """The labels, or an error if there are none."""
        if not self.gives_one_class:
            raise ValueError(
                f"Accuracy needs one class for each sample, which {self.setting.task_title} does not give. "
                "For its own measure, use quality() and assert_quality()."
            )
        if self.labels is None:
            raise ValueError("This needs the true labels. Give them to Subject.")
        return self.labels

    def at_sites(self, kept: Mask) -> "Evidence":
        """The evidence of a campaign that had only these sites."""
        numbers = np.flatnonzero(kept)
        setting = replace(
            self.setting,
            sites=tuple(self.setting.sites[number] for number in numbers),
            bits=tuple(self.setting.bits[number] for number in numbers),
            sizes=self.setting.sizes and self.setting.sizes.at_sites(kept),
        )
        trials = self.trials[kept[self.trials.site]]
        renumbered = np.searchsorted(numbers, trials.site).astype(np.int32)
        return replace(self, setting=setting, trials=replace(trials, site=renumbered))

    def of_trials(self, kept: Mask) -> "Evidence":
        """The evidence of some trials of each site, which were picked whatever their outcome."""
        return replace(self, trials=self.trials[kept])

    @cached_property
    def clean_counts(self) -> Ints:
        """How many samples have each class in their clean answer."""
        return np.bincount(self.held.number, minlength=len(self.classes))

    @cached_property
    def counts(self) -> Ints:
        """Trials at each site."""
        return np.bincount(self.trials.site, minlength=len(self.setting.sites))

    # All estimates and bounds rest on `weights` and `caps`, and on no assumption about the plan of trials:
    # the sum of `weights` over a site's trials with some outcome must be unbiased for its probability there,
    # and `caps` must not depend on any outcome.

    def weights(self, rows: Any = slice(None)) -> Floats:
        """What each of these trials adds to the probability of its outcome at its site."""
        weights = self.trials.weight[rows] / self.counts[self.trials.site[rows]]
        return self._emphasised(weights, rows)

    @cached_property
    def caps(self) -> Floats:
        """The most that one trial could add to a probability at each site."""
        return np.asarray(self.setting.weight_cap * self._emphasis.max(1) / self.counts)

    @cached_property
    def _emphasis(self) -> Floats:
        """By site and shape, the factor on a trial's weight."""
        sizes = self.setting.sizes
        if sizes is None:
            return np.ones((len(self.setting.sites), 1))
        return sizes.emphasis(sizes.table if self.exposure is None else self.exposure)

    def _emphasised(self, values: Floats, rows: Any = slice(None)) -> Floats:
        if self.setting.sizes is None:
            return values
        shapes = self.setting.shape_of[self.trials.sample[rows]]
        return np.asarray(values * self._emphasis[self.trials.site[rows], shapes])

    @cached_property
    def is_detected(self) -> Mask:
        """The trials that give no answer, because their NaN or infinity is noticed."""
        if self.setting.detects_nonfinite:
            return ~self.trials.finite
        return np.zeros(len(self.trials), bool)

    @property
    def is_dangerous(self) -> Mask:
        """The trials that fail unnoticed, or would if nothing were detected."""
        if self.trials.dangerous is None:
            return self.trials.failed
        return self.trials.dangerous

    @cached_property
    def failures(self) -> Changed:
        """The trials that failed unnoticed."""
        return self.changed(self._failed_unnoticed())

    @cached_property
    def changes(self) -> Changes:
        """What the trials did to each class."""
        classes = len(self.classes)
        detected = self.changed(self.is_detected)
        if self.trials.events is None:
            return Changes.of_classifier(self.failures, detected, self.clean, self.trials.predicted)
        return Changes.of_sets(self.failures, detected, self.clean, self.trials.events, classes)

    def changed(self, chosen: Mask) -> Changed:
        """Some trials, with their weights."""
        rows = np.flatnonzero(chosen)
        return Changed(
            row=rows,
            sample=self.trials.sample[rows],
            site=self.trials.site[rows].astype(np.int64),
            weight=self.weights(rows),
        )

    def tally(self, changed: Changed, groups: Ints, size: int, chances: Floats) -> Tally:
        """Tally some trials by group, when a fault strikes each site with its chance."""
        return Tally.of(groups, changed.weight * chances[changed.site], size, (self.caps * chances).max())

    def failure_rate(self, by: str | None, alpha: float) -> pd.DataFrame:
        """The table of `Campaign.failure_rate`."""
        check_choice("value of by", by, (None, "site", "bit"))
        if by == "site":
            return self.site_failure_rates(alpha).frame(self.site_index)
        if by == "bit":
            bits = sorted({bit for chosen in self.setting.bits for bit in chosen})
            rates = self.failure_share(self.trials.bit, bits[-1] + 1, alpha)
            return rates.frame().rename_axis("bit").loc[bits]
        looks = min(self.looks, PRECISION_LOOKS)
        return self.failure_chance(self.setting.bit_shares, alpha / looks).frame(["all sites"])

    def failure_chance(self, chances: Floats, alpha: float) -> Estimate:
        """The probability of a failure, when a fault strikes each site with its chance."""
        credits = self._credits
        if credits is None or credits.lowest == 0 or not chances.any():
            tally = self.tally(self.failures, np.zeros_like(self.failures.site), 1, chances)
            return weighted_sum(tally, self.counts[chances > 0].sum(), alpha).at_most(chances.sum())
        weights = chances / self.counts
        values = self._emphasised(credits.values * weights[self.trials.site])
        heaviest = (weights * self._emphasis.max(1)).max()

        def above_zero(amounts: Floats, most: float) -> Tally:
            positive = amounts[amounts > 0]
            return Tally.of(np.zeros(len(positive), np.int64), positive, 1, most * heaviest)

        gains = above_zero(values, credits.highest)
        losses = above_zero(-values, -credits.lowest)
        return signed_sum(gains, losses, len(values), alpha).at_least(0).at_most(chances.sum())

    @cached_property
    def _credits(self) -> Credits | None:
        if self.trials.strata is None:
            return None
        return credits_of(self.trials, self._failed_unnoticed(), self.setting.sites, self.setting.bits)

    def _failed_unnoticed(self) -> Mask:
        return self.trials.failed & ~self.is_detected

    def site_failure_rates(self, alpha: float) -> Estimate:
        """The probability of a failure, given a fault at each site."""
        tally = Tally.of(self.failures.site, self.failures.weight, len(self.counts), self.caps)
        return weighted_sum(tally, self.counts, alpha).at_most(1)

    def failure_share(self, groups: NDArray[Any], size: int, alpha: float) -> Estimate:
        """The failure rate within groups of trials. `groups` has a column for each group of a trial."""
        chances = self.setting.bit_shares
        weights = self.weights() * chances[self.trials.site]
        # Group g has the cell 2g for its trials that passed, and 2g + 1 for those that failed.
        cells = 2 * groups.astype(np.int64)
        cells[self.failures.row] += 1
        repeated = np.broadcast_to(weights[:, None], cells.shape)
        tally = Tally.of(cells.ravel(), repeated.ravel(), 2 * size, (self.caps * chances).max())
        return share(tally[1::2], tally[::2], alpha)

    def faults_of(self, row: int) -> str:
        """The code of a trial's faults."""
        site = self.setting.sites[self.trials.site[row]].name
        pairs = zip(self.trials.index[row].tolist(), self.trials.bit[row].tolist(), strict=True)
        return ", ".join(fault_source(site, index, bit, self.setting.fault) for index, bit in pairs)

    def table(self) -> pd.DataFrame:
        """The table of `Campaign.trials`."""
        trials = self.trials
        faults = trials.index.shape[1]

        def each(column: NDArray[Any]) -> NDArray[Any]:
            return np.repeat(column, faults) if faults > 1 else column

        unknown = np.broadcast_to(np.nan, trials.index.shape)
        columns = {
            "sample": each(trials.sample),
            "site": pd.Categorical.from_codes(each(trials.site), self.site_index.rename(None)),
            "index": trials.index.ravel(),
            # Users compute 1 << bit, which a narrow type would wrap.
            "bit": trials.bit.ravel().astype(np.int64),
            "fault": pd.Categorical.from_codes(np.zeros(trials.bit.size, np.int8), [self.setting.fault]),
            "before": (unknown if trials.before is None else trials.before).ravel(),
            "after": (unknown if trials.after is None else trials.after).ravel(),
            **{name: each(column) for name, column in self._class_columns().items()},
            "finite": each(trials.finite),
            "failed": each(self._failed_unnoticed()),
            "weight": each(self.weights()),
        }
        if faults > 1:
            columns = {"trial": each(np.arange(len(trials))), **columns}
        return pd.DataFrame(columns)

    def _class_columns(self) -> dict[str, Array]:
        trials = self.trials
        if trials.events is not None:
            return lost_and_gained(trials.events)
        if self.known_classes is None:
            return {}
        return {"clean": self.clean.astype(np.int32)[trials.sample], "predicted": trials.predicted}


def check_against(against: str) -> None:
    """Raise unless it names what an answer can be judged against."""
    check_choice("value of against", against, ("clean", "labels"))
