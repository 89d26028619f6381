"""The accounts of all of a model's campaigns, added up. Each has its share of the chance of a miss."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np
import pandas as pd

from ..analysis.classes import check_of
from ..analysis.explanation import Judgement, doubt_of, most_to_blame
from ..analysis.intervals import Estimate, share_of_bounded
from ..analysis.verdict import Check, Verdict
from ..columns import Floats
from ..errors import listing
from ..faults.protection import Protection
from ..faults.sites import TARGETS, Site
from .account import CORRECTED, COVERED, DANGEROUS, DETECTED, SILENT, Account

MASKED = "masked"
OUTCOMES = (MASKED, CORRECTED, DETECTED, SILENT)
# Beyond this many faults in one inference, their effects no longer simply add up.
_MANY_FAULTS = 0.1


@dataclass(frozen=True)
class Ledger:
    accounts: Sequence[Account]

    @property
    def sites(self) -> list[Site]:
        return [site for account in self.accounts for site in account.evidence.setting.sites]

    @property
    def site_index(self) -> pd.Index:
        return pd.Index([site.name for site in self.sites], name="site")

    @property
    def mechanisms(self) -> list[str | None]:
        return [mechanism for account in self.accounts for mechanism in account.mechanisms]

    @property
    def looks(self) -> int:
        return max(account.evidence.looks for account in self.accounts)

    @property
    def assessed(self) -> dict[str, float]:
        """The share of each target's bits that the campaigns cover."""
        settings = [account.evidence.setting for account in self.accounts]
        return {
            target: sum(each.coverage for each in settings if each.target == target) for target in TARGETS
        }

    def each_site(self, column: Callable[[Account], Floats]) -> Floats:
        return np.concatenate([column(account) for account in self.accounts])

    @property
    def bits(self) -> Floats:
        """What each site stores, whichever of its bits were selected."""

        def stored(account: Account) -> Floats:
            setting = account.evidence.setting
            widths = np.array([site.format.width for site in setting.sites])
            return np.asarray(setting.stored_bits * widths / [len(bits) for bits in setting.bits])

        return self.each_site(stored)

    @property
    def words(self) -> Floats:
        return np.asarray(np.ceil(self.bits / self.accounts[0].hardware.word_bits))

    def protection(self, mechanism: str | None) -> Protection:
        return Protection(mechanism, self.accounts[0].hardware.word_bits)

    def under(self, mechanisms: Sequence[str | None]) -> "Ledger":
        """With this protection at each site."""
        rest = iter(mechanisms)
        return Ledger(
            [replace(each, mechanisms=[next(rest) for _ in each.mechanisms]) for each in self.accounts]
        )

    def summed(self, estimate: Callable[[Account, float], Estimate], alpha: float) -> Estimate:
        """Campaigns with one seed draw related trials, so each is bounded by itself."""
        each = alpha / len(self.accounts)
        return reduce(Estimate.plus, (estimate(account, each) for account in self.accounts))

    def total(self, name: str, alpha: float) -> Estimate:
        return self.summed(lambda account, each: account.total(name, each), alpha)

    def by_site(self, name: str, alpha: float) -> Estimate:
        return Estimate(*np.concatenate([account.by_site(name, alpha) for account in self.accounts], axis=1))

    def by_class(self, alpha: float, *, lost: bool) -> Estimate:
        """The FIT of the silent faults that gain each class, or that lose it."""

        def own(account: Account, each: float) -> Estimate:
            changes = account.evidence.changes
            return account.by_class(changes.losses if lost else changes.gains, each)

        return self.summed(own, alpha)

    def shares(self, outcome: str, alpha: float, *, by_site: bool) -> Estimate:
        """Of all faults, or of those at each site."""
        if outcome == MASKED:
            return self.shares(DANGEROUS, alpha, by_site=by_site).complement()
        raw = self.each_site(lambda account: account.raw)
        if by_site:
            return self.by_site(outcome, alpha).times(1 / raw)
        return self.total(outcome, alpha).times(1 / raw.sum())

    def coverage(self, alpha: float) -> Estimate:
        return share_of_bounded(self.total(COVERED, alpha / 2), self.total(SILENT, alpha / 2))

    def table(self, alpha: float) -> pd.DataFrame:
        """The table of `Safety.table`."""
        hardware = self.accounts[0].hardware
        protections = list(map(self.protection, self.mechanisms))
        columns = {
            "target": [site.target for site in self.sites],
            "kind": [site.kind for site in self.sites],
            "dtype": [site.dtype for site in self.sites],
            "bits": self.each_site(lambda account: account.evidence.setting.stored_bits),
            "exposure_seconds": [hardware.exposure_seconds(site.target) for site in self.sites],
            "raw_fit": self.each_site(lambda account: account.raw),
            "protection": [mechanism or "none" for mechanism in self.mechanisms],
            "check_bits": self.words * [each.check_bits for each in protections],
            "checks": self.words * [each.checks for each in protections],
            "trials": self.each_site(lambda account: account.evidence.counts.astype(float)).astype(np.int64),
        }
        estimates = {outcome: self.shares(outcome, alpha, by_site=True) for outcome in OUTCOMES}
        for name, each in (estimates | {"fit": self.by_site(SILENT, alpha)}).items():
            columns |= {name: each.estimate, f"{name}_lower": each.lower, f"{name}_upper": each.upper}
        return pd.DataFrame(columns, self.site_index)

    def fit_check(self, maximum: float, alpha: float) -> Check:
        """At one of a gate's looks."""
        return check_of("FIT", self.total(SILENT, alpha / self.looks), 0, "at most", maximum)

    def judgement(self, gate: str, check: Check) -> Judgement:
        """The silent faults are to blame for whatever check."""
        blames = [account.blame(part) for part, account in enumerate(self.accounts)]
        return Judgement(
            Verdict(gate, (check,), notes=self._notes()),
            blame=lambda _: most_to_blame(blames),
            doubts=lambda: list(map(doubt_of, blames)),
        )

    def _notes(self) -> tuple[str, ...]:
        left_out = [target for target in TARGETS if all(site.target != target for site in self.sites)]
        notes = [f"No campaign is on the {target}, so their faults are left out." for target in left_out]
        for mechanism in dict.fromkeys(filter(None, self.mechanisms)):
            names = [
                site.name for site, own in zip(self.sites, self.mechanisms, strict=True) if own == mechanism
            ]
            notes.append(f"It counts on {mechanism} at {listing(names)}.")
        hardware = self.accounts[0].hardware
        faults = self.each_site(lambda account: account.exposed).sum() / hardware.inferences_per_hour / 1e9
        if faults > _MANY_FAULTS:
            notes.append(
                f"An inference meets {faults:.2g} faults on average, and each is counted as if it were alone."
            )
        return tuple(notes)
