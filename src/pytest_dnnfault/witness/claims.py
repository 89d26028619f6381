"""Trials whose results are yet to be confirmed."""

from dataclasses import dataclass, replace

import numpy as np

from ..columns import Array, Floats, Ints, Mask
from ..faults.strikes import Strikes, Struck
from ..tasks.rulings import Rulings


@dataclass(frozen=True)
class Claims:
    """What the engine, a cache or a worker says of some trials, which are numbered from 0.

    Attributes:
        samples: Each trial's sample, by its number in the data set.
        strikes: Their faults, as a table of their own.
        rulings: Their results.
        outputs: Their outputs, which only the engine still has.
        struck: The values that their faults met, likewise.
    """

    samples: Ints
    strikes: Strikes
    rulings: Rulings
    outputs: Array | None = None
    struck: Struck | None = None

    def __len__(self) -> int:
        return len(self.samples)

    def of_trials(self, trials: Ints) -> "Claims":
        """The claims about these ascending trials."""
        faults = np.flatnonzero(np.isin(self.strikes.trial, trials))
        strikes = self.strikes[faults]
        return Claims(
            samples=self.samples[trials],
            strikes=strikes.restarted(np.searchsorted(trials, strikes.trial)),
            rulings=self.rulings[trials],
            outputs=None if self.outputs is None else self.outputs[trials],
            struck=None if self.struck is None else self.struck[faults],
        )

    def with_outputs(self, outputs: Array) -> "Claims":
        return replace(self, outputs=outputs)

    def first_faults(self) -> Strikes:
        """One fault for each trial."""
        _, rows = np.unique(self.strikes.trial, return_index=True)
        return self.strikes[rows]

    def sizes(self) -> Floats:
        """Ranks the trials by their change. Without the values, the bit tells: a float's top exponent bit leads."""
        first = self.first_faults()
        if self.struck is None:
            formats = [site.format for site in first.sites]
            top_bits = np.array([each.width - 1 - bool(each.mantissa_bits) for each in formats])
            return np.asarray(-np.abs(first.bit - top_bits[first.site]), float)
        struck = self.struck[first.row]
        with np.errstate(all="ignore"):
            return np.asarray(np.nan_to_num(np.abs(struck.after - struck.before), nan=0, posinf=0))

    def overflowing(self, struck: Struck) -> Mask:
        """The trials that end in NaN or infinity, or have a faulty value whose square its format cannot hold."""
        limits = np.sqrt([site.format.largest for site in self.strikes.sites])
        huge = np.abs(struck.after) >= limits[self.strikes.site]
        result = ~self.rulings.finite
        result[self.strikes.trial[huge]] = True
        return result
