"""One campaign's faults in FIT, by how they end.

An example. A weight has 1,000,000 bits, whose upsets 500 inferences meet in 10⁹ hours. Of its trials, 2% change
the answer, and a monitor flags nine in ten of those:

                     masked   corrected   detected   silent
    as it is          490        0           9         1
    with ECC          490       10           0         0, but for words with three flips

A fault that would have left the answer as it is counts as masked, whatever notices it. So the other three columns
are the dangerous faults, and `diagnostic_coverage` cannot be raised by flagging harmless ones.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..analysis.changes import ByClass, Changed
from ..analysis.evidence import Evidence
from ..analysis.explanation import Blame
from ..analysis.intervals import Estimate, Tally, sums_by_group, weighted_sum
from ..columns import Floats, Mask
from ..faults.protection import Protection, Shares
from ..faults.sites import WEIGHTS
from .hardware import Hardware

CORRECTED = "corrected"
DETECTED = "detected"
SILENT = "silent"
# Sums of those.
COVERED = "covered"
DANGEROUS = "dangerous"


@dataclass(frozen=True)
class _Fate:
    """The dangerous trials that end one way, and the FIT that each adds. `most` is by site, for a weight of 1."""

    trials: Changed
    amounts: Floats
    most: Floats


@dataclass(frozen=True)
class Account:
    """`mechanisms` has each site's protection, and `recomputed` the trials that a guard puts right."""

    evidence: Evidence
    hardware: Hardware
    mechanisms: Sequence[str | None]
    recomputed: Mask

    @cached_property
    def raw(self) -> Floats:
        """By site, how many inferences in 10⁹ hours meet a fault."""
        setting = self.evidence.setting
        return setting.stored_bits * self.hardware.fit_per_bit(setting.target)

    def shares_under(self, mechanism: str | None) -> Shares:
        setting = self.evidence.setting
        rate = self.hardware.error_rate(setting.target)
        if setting.target == WEIGHTS:
            # Flips gather in a word until the next reload, so its neighbours have up to twice the usual time.
            rate *= 2
        return Protection(mechanism, self.hardware.word_bits).shares(setting.bits_per_fault, min(rate, 1))

    @cached_property
    def _by_mechanism(self) -> Floats:
        """The `Shares` of each site's `raw`, as rows."""
        shares = {mechanism: self.shares_under(mechanism) for mechanism in set(self.mechanisms)}
        return np.asarray(np.array([shares[mechanism] for mechanism in self.mechanisms]).T * self.raw)

    @property
    def exposed(self) -> Floats:
        """By site, the part of `raw` that its protection lets through."""
        return np.asarray(self._by_mechanism[2])

    @cached_property
    def silent_trials(self) -> Changed:
        failures = self.evidence.failures
        return failures[~self.recomputed[failures.row]]

    def blame(self, part: int) -> Blame:
        return Blame(self.evidence, self.silent_trials, self.exposed, part)

    def _fate(self, name: str) -> _Fate:
        """The memory's protection acts first. What it lets through ends as its trial did."""
        if name == SILENT:
            trials = self.silent_trials
            return _Fate(trials, trials.weight * self.exposed[trials.site], self.exposed)
        evidence = self.evidence
        trials = evidence.changed(evidence.is_dangerous)
        recomputed = self.recomputed[trials.row]
        flagged = evidence.is_detected[trials.row] & ~recomputed
        corrected, detected, _ = self._by_mechanism
        in_memory, afterwards = {
            CORRECTED: (corrected, recomputed),
            DETECTED: (detected, flagged),
            COVERED: (corrected + detected, recomputed | flagged),
            DANGEROUS: (corrected + detected, np.ones(len(trials), bool)),
        }[name]
        amounts = trials.weight * (in_memory[trials.site] + afterwards * self.exposed[trials.site])
        is_possible = name == DANGEROUS or self.recomputed.any() or evidence.setting.detects_nonfinite
        if name == CORRECTED:
            is_possible = self.recomputed.any()
        return _Fate(trials, amounts, in_memory + self.exposed * is_possible)

    def total(self, name: str, alpha: float) -> Estimate:
        """The FIT of the faults that end so."""
        fate = self._fate(name)
        return self._sums(np.zeros(len(fate.trials), np.int64), fate.amounts, 1, fate.most, alpha)

    def by_site(self, name: str, alpha: float) -> Estimate:
        fate = self._fate(name)
        counts = self.evidence.counts
        tally = Tally.of(fate.trials.site, fate.amounts, len(counts), self.evidence.caps * fate.most)
        return weighted_sum(tally, counts, alpha).at_most(fate.most)

    def by_class(self, entries: ByClass, alpha: float) -> Estimate:
        """The FIT of the silent faults among these."""
        entries = entries[~self.recomputed[entries.row]]
        amounts = entries.weight * self.exposed[entries.site]
        return self._sums(entries.number, amounts, len(self.evidence.classes), self.exposed, alpha)

    def _sums(self, groups: np.ndarray, amounts: Floats, size: int, most: Floats, alpha: float) -> Estimate:
        evidence = self.evidence
        cap = (evidence.caps * most).max()
        return sums_by_group(groups, amounts, size, cap, len(evidence.trials), alpha).at_most(most.sum())
