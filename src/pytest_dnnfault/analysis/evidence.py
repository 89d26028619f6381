"""A campaign's trials, with all that is needed to interpret them."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ..errors import check_choice
from ..faults import fault_source
from ..sites import Site
from .classes import Classes
from .intervals import Estimate, Floats, Ints, Tally, alpha_of, share, weighted_sum
from .trials import Trials

DETECTED = -1


@dataclass(frozen=True)
class Setting:
    """What a campaign asked. `bits` has each site's selected bits.

    `weight_cap` is the largest weight that a trial could have had, or 0 when the trials are exhaustive.
    `coverage` is the share of the model's bits of this target that the sites and bits cover.
    `uncovered` names what the model stores of this target but no fault can strike.
    `task` is None when nothing told what the model's output means.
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
    task: str | None = "classification"

    @property
    def target(self) -> str:
        return self.sites[0].target


@dataclass(frozen=True)
class Evidence:
    """`looks` is how many times a gate may examine growing evidence; its confidence allows for them all."""

    setting: Setting
    classes: Classes
    clean: Ints
    labels: Ints | None
    trials: Trials
    looks: int = 1
    provenance: dict[str, Any] = field(default_factory=dict)

    @property
    def site_index(self) -> pd.Index:
        return pd.Index([site.name for site in self.setting.sites], name="site")

    def alpha(self, confidence: float | None) -> float:
        return alpha_of(self.setting.confidence if confidence is None else confidence)

    def truth(self, against: str) -> Ints:
        """The class that each sample belongs to."""
        check_choice("value of against", against, ("clean", "labels"))
        return self.clean if against == "clean" else self.required_labels()

    def required_labels(self) -> Ints:
        if self.labels is None:
            raise ValueError("This needs the true labels. Give them to Subject.")
        return self.labels

    @cached_property
    def counts(self) -> Ints:
        """Trials at each site."""
        return np.bincount(self.trials.site, minlength=len(self.setting.sites))

    @cached_property
    def caps(self) -> Floats:
        """The most that one trial could add to a probability at each site."""
        return self.setting.weight_cap / self.counts

    @cached_property
    def answers(self) -> NDArray[Any]:
        """What the system answered in each trial: a class, or DETECTED."""
        if self.setting.nonfinite == "detected":
            return np.where(self.trials.finite, self.trials.predicted, DETECTED)
        return self.trials.predicted

    @cached_property
    def changed(self) -> "Changed":
        rows = np.flatnonzero(self.answers != self.clean.astype(np.int32)[self.trials.sample])
        site, sample = self.trials.site[rows].astype(np.int64), self.trials.sample[rows]
        weight = self.trials.weight[rows] / self.counts[site]
        return Changed(rows, sample, site, self.clean[sample], self.answers[rows].astype(np.int64), weight)

    @cached_property
    def failures(self) -> "Changed":
        """The trials that gave another class, unnoticed."""
        return self.changed[self.changed.answer != DETECTED]

    def failure_rate(self, by: str | None, alpha: float) -> pd.DataFrame:
        check_choice("value of by", by, (None, "site", "bit"))
        if by == "bit":
            return self._failure_rate_by_bit(alpha)
        return self.failure_estimate(by == "site", alpha).frame(self.site_index if by else ["all sites"])

    def failure_estimate(self, by_site: bool, alpha: float) -> Estimate:
        failures, sites = self.failures, len(self.counts)
        if by_site:
            rate = weighted_sum(
                Tally.of(failures.site, failures.weight, sites), self.counts, self.caps, alpha
            )
        else:
            tally = Tally.of(np.zeros_like(failures.site), failures.weight / sites, 1)
            rate = weighted_sum(tally, len(self.trials), self.caps.max() / sites, alpha)
        return Estimate(*(np.minimum(column, 1) for column in rate))

    def _failure_rate_by_bit(self, alpha: float) -> pd.DataFrame:
        bits = sorted({bit for chosen in self.setting.bits for bit in chosen})
        rate = self.failure_share(self.trials.bit, bits[-1] + 1, alpha)
        return rate.frame().rename_axis("bit").loc[bits]

    def failure_share(self, groups: NDArray[Any], size: int, alpha: float) -> Estimate:
        """The failure rate within groups of trials. `groups` has a column for each group of a trial."""
        weight = self.trials.weight / self.counts[self.trials.site]
        failed = np.zeros(len(weight), bool)
        failed[self.failures.row] = True

        def tally(rows: NDArray[np.bool_]) -> Tally:
            return Tally.of(groups[rows].ravel(), np.repeat(weight[rows], groups.shape[1]), size)

        return share(tally(failed), tally(~failed), self.caps.max(), alpha)

    def faults_of(self, row: int) -> str:
        """The code of a trial's faults."""
        site = self.setting.sites[self.trials.site[row]].name
        pairs = zip(self.trials.index[row].tolist(), self.trials.bit[row].tolist(), strict=True)
        return ", ".join(fault_source(site, index, bit, self.setting.fault) for index, bit in pairs)

    def table(self) -> pd.DataFrame:
        trials, faults = self.trials, self.trials.index.shape[1]

        def each(column: NDArray[Any]) -> NDArray[Any]:
            return np.repeat(column, faults) if faults > 1 else column

        columns = {
            **({"trial": each(np.arange(len(trials)))} if faults > 1 else {}),
            "sample": each(trials.sample),
            "site": pd.Categorical.from_codes(each(trials.site), self.site_index.rename(None)),
            "index": trials.index.ravel(),
            # Users compute 1 << bit, which a narrow type would wrap.
            "bit": trials.bit.ravel().astype(np.int64),
            "fault": pd.Categorical.from_codes(np.zeros(trials.bit.size, np.int8), [self.setting.fault]),
            "before": trials.before.ravel(),
            "after": trials.after.ravel(),
            "clean": each(self.clean.astype(np.int32)[trials.sample]),
            "predicted": each(trials.predicted),
            "finite": each(trials.finite),
            "weight": each(trials.weight / self.counts[trials.site]),
        }
        return pd.DataFrame(columns)


@dataclass(frozen=True)
class Changed:
    """Trials whose answer differs from the clean one. `weight` is each one's probability at its site."""

    row: Ints
    sample: NDArray[Any]
    site: Ints
    clean: Ints
    answer: Ints
    weight: Floats

    def __getitem__(self, rows: Any) -> "Changed":
        return Changed(*(getattr(self, name)[rows] for name in self.__dataclass_fields__))
