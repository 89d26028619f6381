"""The witness: the model's own call confirms what the engine, a cache or a worker says.

It gives every sample's clean answer, and runs some trials again on the plain executor. Two computations
of one network always differ by rounding, so a difference is weighed in three steps:

1. Within a small share of the scores' spread, it is rounding.
2. Beyond that, the model is asked again with its activations shaken by a few units in the last place.
   If its own scores then move as far, as they do at a rounding step or a near tie, it is rounding too.
3. Where values overflow, the order of a sum can decide the result. A lone such difference gets the plain
   result, and leads to a look at more trials like it.

Any other difference refutes the engine for this model.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..frameworks.interface import Tamper
from ..frameworks.samples import Samples
from ..sites import WEIGHTS, Site
from .agreement import Floats, allowance, gaps, last_place, rounding_share
from .claims import Claims, Picker
from .decisions import clean_classes
from .plain import run_plain
from .runner import Runner
from .strikes import Ints, Strikes, widened

_UNKNOWN = -1
# A plain trial costs up to 150 of the engine's, so these two shares keep the witness below a tenth of the time.
_PICKS_PER_TRIAL = 1 / 2048
_PICKS_PER_CLEAN_PASS = 1 / 32
# Each campaign starts with as many picks as fit these activations, which is quick for any model.
_FIRST_PICKS_BYTES = 16 * 1024**2
_FEWEST_FIRST_PICKS = 4
_MOST_FIRST_PICKS = 32
# A large flip makes the terms of a sum much larger than its result.
_TRIAL_FACTOR = 5
# Reading the wrong site or index is off by about the size of the values themselves.
_VALUE_SHARE = 0.05
_INTEGER_STEPS = 2
# Rounding adds up over a layer, so a shake is this many last places of a 32-bit or wider float.
_SHAKE_PLACES = 16
_SHAKES = 2
# A difference is rounding up to this many times the largest of the few that were seen under shaking.
_SHAKE_FACTOR = 4
# A model that rounds coarsely throughout raises its own share, but one near tie must not blind the witness.
_LARGEST_SHARE = 0.04
_OVERFLOW_FOLLOW_UPS = 16
_OVERFLOWS_TOLERATED = 2
_OVERFLOW_SHARE_TOLERATED = 0.05


@dataclass(frozen=True)
class Correction:
    """The plain executor's scores for a trial at overflow."""

    trial: int
    scores: NDArray[Any]


class Witness:
    """`clean` has the model's own class for each sample that it was asked about.

    A sample is `tied` where rounding makes the engine's clean class another; its trials must run plain.
    """

    def __init__(self, runner: Runner, samples: Samples) -> None:
        self._runner = runner
        self._samples = samples
        self.clean = np.full(len(samples), _UNKNOWN)
        self.tied = np.zeros(len(samples), bool)
        self._confirmed = np.zeros(len(samples), bool)
        self._share = rounding_share(site.dtype for site in runner.sites if site.target != WEIGHTS)
        self._overflows_checked = 0
        self._overflows_disputed = 0
        self.begin()

    def begin(self) -> None:
        """Look anew at every kind of site, as a campaign starts."""
        fitting = _FIRST_PICKS_BYTES // self._runner.sample_bytes
        self._owed = float(np.clip(fitting, _FEWEST_FIRST_PICKS, _MOST_FIRST_PICKS))
        self._picker = Picker()

    def owe(self, picks: float) -> None:
        self._owed += picks

    def picks_due(self, strikes: Strikes, trials: int) -> int:
        """Count these trials, and tell how many to run again."""
        self.owe(trials * _PICKS_PER_TRIAL)
        return max(int(self._owed), self._picker.unseen_kinds(strikes))

    def clean_classes(self, numbers: Ints) -> Ints:
        """The model's own answers."""
        unknown = numbers[self.clean[numbers] == _UNKNOWN]
        for start in range(0, len(unknown), self._runner.batch_size):
            self.clean_scores(unknown[start : start + self._runner.batch_size])
        return self.clean[numbers]

    def clean_scores(self, numbers: Ints) -> NDArray[Any]:
        scores = self._runner.forward(self._samples.take(numbers))
        self.clean[numbers] = clean_classes(self._runner.decider, scores, numbers)
        return scores

    def confirm_clean(self, numbers: Ints, found: NDArray[Any]) -> None:
        """Hold the engine's clean scores against the model's own, once for each sample."""
        self.owe(len(numbers) * _PICKS_PER_CLEAN_PASS)
        new = ~self._confirmed[numbers]
        if not new.any():
            return
        numbers = numbers[new]
        found = found[new]
        own = self.clean_scores(numbers)
        if own.shape != found.shape:
            raise self._runner.refuted("its captured graph gives scores of another shape")
        for row in np.flatnonzero(self._differ(found, own, 1)):
            here = slice(row, row + 1)
            # An earlier sample may have shown meanwhile that the model rounds coarsely.
            if self._differ(found[here], own[here], 1).any():
                shaken = self._shaken(numbers[here], Strikes.none())
                if not self._within_shaking(found[here], own[here], shaken):
                    raise self._runner.refuted(
                        f"its captured graph does not give the model's own scores for sample {numbers[row]}"
                    )
        self.tied[numbers] = self._runner.decider.predict(found) != self.clean[numbers]
        self._confirmed[numbers] = True

    def confirm_stored_clean(self, numbers: Ints, claimed: Ints, source: str) -> None:
        """Hold the clean classes of a cache or a worker against the model's own."""
        for sample in numbers[self.clean_classes(numbers) != claimed]:
            own = self._runner.forward(self._samples.take([sample]))
            if not self._nearly_wins(claimed[numbers == sample], own).all():
                raise self._runner.refuted(f"{source} gave another clean class for sample {sample}")

    def confirm(self, claims: Claims, count: int, source: str) -> list[Correction]:
        """Run `count` of the trials again. `source` names who made the claims, for the reason of a refutation."""
        self._owed = max(self._owed - count, 0)
        picks = self._picker.pick(claims, claims.predicted != self.clean_classes(claims.samples), count)
        corrections = list(self._disputes(claims, picks, source))
        if corrections:
            alike = self._overflows_like(claims, corrections[0].trial)
            corrections += self._disputes(claims, np.setdiff1d(alike, picks), source)
        tolerated = max(_OVERFLOWS_TOLERATED, _OVERFLOW_SHARE_TOLERATED * self._overflows_checked)
        if corrections and self._overflows_disputed > tolerated:
            raise self._refuted(claims, corrections[0].trial, source)
        return corrections

    def _disputes(self, everything: Claims, trials: Ints, source: str) -> Iterator[Correction]:
        """The trials at overflow that differ. Any other difference beyond rounding raises."""
        if not len(trials):
            return
        claims = everything.of_trials(trials)
        strikes = claims.strikes.unstruck()
        own = self._plain_scores(claims.samples, strikes)
        overflows = _overflowing(strikes, len(claims)) | ~claims.finite | ~np.isfinite(own).all(1)
        self._overflows_checked += int(overflows.sum())
        misread, rounded_apart = self._compare_values(claims, strikes)
        for row in np.flatnonzero(misread | (self._contradicted(claims, own) & ~rounded_apart)):
            if self._is_rounding(claims.of_trials(np.array([row])), own[row : row + 1], misread[row]):
                continue
            if misread[row] or not overflows[row]:
                raise self._refuted(claims, int(row), source)
            self._overflows_disputed += 1
            yield Correction(int(trials[row]), own[row : row + 1])

    def _contradicted(self, claims: Claims, own: NDArray[Any]) -> NDArray[np.bool_]:
        finite = np.isfinite(own).all(1)
        same_class = claims.predicted == self._runner.decider.predict(own)
        differs = ~same_class & ~self._nearly_wins(claims.predicted, own)
        if claims.scores is not None:
            differs |= finite & self._differ(claims.scores, own, _TRIAL_FACTOR)
        return np.asarray(differs | (finite != claims.finite))

    def _compare_values(self, claims: Claims, own: Strikes) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        """Which trials struck another value than the model's, and which a value just across a power of two."""
        misread = np.zeros(len(claims), bool)
        rounded_apart = np.zeros(len(claims), bool)
        if claims.scores is None:
            return misread, rounded_apart
        # A fault at a second site strikes a value that the first has changed, perhaps to an overflow.
        first_sites = claims.first_faults().site
        several_sites = own.trial[own.site != first_sites[own.trial]]
        for site, here in own[~np.isin(own.trial, several_sites)].by_site():
            before, after = own.values[here.row].T
            before_gap, after_gap = gaps(claims.strikes.values[here.row], own.values[here.row]).T
            close = before_gap <= self._value_allowance(site, before)
            misread[here.trial[~close]] = True
            apart = close & (before_gap > 0) & ~(after_gap <= _VALUE_SHARE * np.abs(after))
            rounded_apart[here.trial[apart]] = True
        return misread, rounded_apart

    def _value_allowance(self, site: Site, values: Floats) -> Floats | float:
        if site.target == WEIGHTS:
            return 0.0
        if not site.format.mantissa_bits:
            return _INTEGER_STEPS
        typical = self._runner.norm(site) / np.sqrt(site.size)
        share = max(_VALUE_SHARE, _TRIAL_FACTOR * self._share)
        return np.asarray(share * np.fmax(np.abs(values), typical))

    def _is_rounding(self, claim: Claims, own: NDArray[Any], misread: bool) -> bool:
        strikes = claim.strikes.unstruck()
        if misread:
            # Behind a rounding step, the value itself is unstable.
            claimed = claim.strikes.values[:, 0]
            site = strikes.sites[strikes.site[0]]
            return any(
                (gaps(claimed, strikes.values[:, 0]) <= self._value_allowance(site, claimed)).all()
                for _ in self._shakes(claim.samples, strikes)
            )
        shaken = self._shaken(claim.samples, strikes)
        if any(not self._contradicted(claim, scores).any() for scores in shaken):
            return True
        return claim.scores is not None and self._within_shaking(claim.scores, own, shaken)

    def _within_shaking(self, found: NDArray[Any], own: NDArray[Any], shaken: list[NDArray[Any]]) -> bool:
        reach = _SHAKE_FACTOR * max(gaps(scores, own).max() for scores in shaken)
        if not gaps(found, own).max() <= reach < np.inf:
            return False
        spread = allowance(own, 1, "", self._runner.least_spread).min()
        if reach <= _LARGEST_SHARE * spread:
            self._share = max(self._share, float(reach / spread))
        return True

    def _shaken(self, samples: Ints, strikes: Strikes) -> list[NDArray[Any]]:
        return list(self._shakes(samples, strikes))

    def _shakes(self, samples: Ints, strikes: Strikes) -> Iterator[NDArray[Any]]:
        """Each shake goes both ways, so that one of the two crosses any step that a value is near."""
        floats = [s for s in self._runner.sites if s.target != WEIGHTS and s.format.mantissa_bits]
        for seed in range(_SHAKES):
            for direction in (1, -1):
                rng = np.random.default_rng(seed)
                shakers: dict[str, Tamper] = {s.name: partial(_shake, rng, direction) for s in floats}
                yield self._plain_scores(samples, strikes, shakers)

    def _plain_scores(
        self, samples: Ints, strikes: Strikes, shakers: dict[str, Tamper] | None = None
    ) -> NDArray[Any]:
        runner = self._runner
        numbers, rows = np.unique(samples, return_inverse=True)
        batch = self._samples.take(numbers)
        if not len(strikes):
            with runner.adapter.preserved(), runner.adapter.tampered(shakers or {}):
                return runner.forward(batch)
        parts = list(run_plain(runner.adapter, batch, rows, strikes, runner.batch_size, shakers))
        scores = np.concatenate([runner.decider.table(scores) for _, scores in parts])
        return scores[np.argsort(np.concatenate([trials for trials, _ in parts]))]

    def _allowance(self, own: NDArray[Any], factor: float) -> Floats:
        return allowance(own, factor * self._share, self._runner.score_type, self._runner.least_spread)

    def _differ(self, found: NDArray[Any], own: NDArray[Any], factor: float) -> NDArray[np.bool_]:
        return np.asarray((gaps(found, own) > self._allowance(own, factor)).any(1))

    def _nearly_wins(self, classes: Ints, own: NDArray[Any]) -> NDArray[np.bool_]:
        """Whether rounding could make these classes win, in finite scores."""
        lead = np.sinh(self._runner.decider.damage(own, classes))
        allowed = self._allowance(own, _TRIAL_FACTOR).min(1)
        return np.asarray(np.isfinite(own).all(1) & (lead <= 2 * allowed))

    def _overflows_like(self, claims: Claims, trial: int) -> Ints:
        """More trials at overflow, from the same site first."""
        sites = claims.first_faults().site
        likely = _overflowing(claims.strikes, len(claims)) | ~claims.finite
        likely |= claims.predicted != self.clean[claims.samples]
        found = np.flatnonzero(likely)
        return np.sort(found[np.argsort(sites[found] != sites[trial], kind="stable")[:_OVERFLOW_FOLLOW_UPS]])

    def _refuted(self, claims: Claims, trial: int, source: str) -> Exception:
        fault = claims.first_faults()[[trial]]
        return self._runner.refuted(
            f"{source} gave another result than the model itself, for sample {claims.samples[trial]} with "
            f"bit {fault.bit[0]} of value {fault.index[0]} at {fault.sites[fault.site[0]].name!r}"
        )


def _overflowing(strikes: Strikes, trials: int) -> NDArray[np.bool_]:
    """The trials with a faulty value whose square its format cannot hold."""
    limits = np.sqrt([site.format.largest for site in strikes.sites])
    result = np.zeros(trials, bool)
    result[strikes.trial[np.abs(strikes.values[strikes.row, 1]) >= limits[strikes.site]]] = True
    return result


def _shake(rng: np.random.Generator, direction: int, values: NDArray[Any]) -> None:
    places = _SHAKE_PLACES if values.itemsize >= 4 else 1
    noise = direction * places * last_place(values.dtype.name) * rng.uniform(-1, 1, values.shape)
    with np.errstate(all="ignore"):
        values[...] = widened(values) * (1 + noise)
