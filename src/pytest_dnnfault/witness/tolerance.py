"""How far two computations of the same outputs may differ by rounding alone."""

import numpy as np

from ..columns import Array, Floats, Mask, flat_rows, widened
from ..engine.agreement import gaps, rounding_share
from ..engine.engine import Engine
from ..faults.formats import last_place
from ..faults.sites import WEIGHTS, Site

# Outputs with a large common offset are themselves stored this many units in the last place apart.
_LAST_PLACES = 8
# A large flip makes the terms of a sum much larger than its result.
_FAULT_FACTOR = 5
# Reading the wrong site or index is off by about the size of the values themselves.
_VALUE_SHARE = 0.05
_INTEGER_STEPS = 2
# A difference is rounding up to this many times the largest of the few that were seen under shaking.
_SHAKE_FACTOR = 4
# A model that rounds coarsely throughout raises its own share, but one near tie must not blind the witness.
_LARGEST_SHARE = 0.04


class Tolerance:
    """Differences are weighed against the spread of the outputs."""

    def __init__(self, engine: Engine) -> None:
        self._scales = engine.scales
        self._share = rounding_share(site.dtype for site in engine.sites if site.target != WEIGHTS)
        self._last_place = last_place(engine.probe_outputs.dtype.name)
        # A lone number has no spread of its own, so its usual size stands in.
        probes = flat_rows(engine.probe_outputs)
        self._least_spread = float(np.abs(probes).max()) if probes.shape[1] == 1 else 0.0

    def allowance(self, outputs: Array, *, faulty: bool) -> Floats:
        """For each value of each row of outputs, the difference that is still rounding."""
        values = _finite_values(outputs)
        share = self._share * _FAULT_FACTOR if faulty else self._share
        with np.errstate(over="ignore"):
            return np.asarray(
                share * self._spreads(values) + _LAST_PLACES * self._last_place * np.abs(values)
            )

    def differ(self, found: Array, own: Array, *, faulty: bool) -> Mask:
        """Which rows of outputs differ by more than rounding."""
        too_far = gaps(flat_rows(found), flat_rows(own)) > self.allowance(own, faulty=faulty)
        return np.asarray(too_far.any(1))

    def within_shaking(self, found: Array, own: Array, shaken: list[Array]) -> bool:
        """Whether the model's `own` outputs move as far when it is shaken. If so, later outputs may too."""
        reach = _SHAKE_FACTOR * max(gaps(outputs, own).max() for outputs in shaken)
        if not gaps(found, own).max() <= reach < np.inf:
            return False
        spread = self._spreads(_finite_values(own)).min()
        if reach < _LARGEST_SHARE * spread:
            self._share = max(self._share, float(reach / spread))
        return True

    def same_values(self, site: Site, found: Floats, own: Floats) -> Mask:
        """Whether values at a site are the model's own, as far as rounding lets one tell."""
        if site.target == WEIGHTS:
            return np.asarray(gaps(found, own) == 0)
        if not site.format.mantissa_bits:
            return gaps(found, own) <= _INTEGER_STEPS
        share = max(_VALUE_SHARE, _FAULT_FACTOR * self._share)
        return gaps(found, own) <= share * np.fmax(np.abs(own), self._scales.typical(site))

    def struck_alike(self, found: Floats, own: Floats) -> Mask:
        """Whether faults left about the same values. Just across a power of two, the same flip does not."""
        return np.asarray(gaps(found, own) <= _VALUE_SHARE * np.nan_to_num(np.abs(own), nan=0, posinf=0))

    def _spreads(self, values: Floats) -> Floats:
        """From the median up, so that one class that is masked out widens the spread only for itself."""
        if values.shape[1] == 1:
            return np.maximum(np.abs(values), self._least_spread)
        deviations = values - np.median(values, axis=1, keepdims=True)
        return np.asarray(np.maximum(deviations.max(1, keepdims=True), np.abs(deviations)))


def _finite_values(outputs: Array) -> Floats:
    return np.nan_to_num(widened(flat_rows(outputs)), nan=0, posinf=0, neginf=0)
