"""The memory that a model runs in, and how it is used."""

import math
from dataclasses import dataclass
from numbers import Real

from ..faults.protection import WORD_BITS, check_word_bits
from ..faults.sites import WEIGHTS

_BITS_PER_MEGABIT = 1e6
_HOURS_PER_FIT = 1e9
_SECONDS_PER_HOUR = 3600


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """One FIT is one event in 10⁹ hours.

    Args:
        fit_per_megabit: Upsets in a million stored bits, before any protection, from the memory's data sheet.
        inference_seconds: How long one inference takes. An activation is exposed for that long.
        inferences_per_hour: How many answers the device gives.
        reload_seconds: How often the weights are loaded anew. An upset stays for half of that, on average.
            Only a campaign on weights needs it.
        word_bits: The data bits that one set of check bits protects.
    """

    fit_per_megabit: float
    inference_seconds: float
    inferences_per_hour: float
    reload_seconds: float | None = None
    word_bits: int = WORD_BITS

    def __post_init__(self) -> None:
        names = ["fit_per_megabit", "inference_seconds", "inferences_per_hour"]
        if self.reload_seconds is not None:
            names.append("reload_seconds")
        for name in names:
            object.__setattr__(self, name, check_positive(name, getattr(self, name)))
        object.__setattr__(self, "word_bits", check_word_bits(self.word_bits))

    def exposure_seconds(self, target: str) -> float:
        """The time in which an upset must strike, for one inference to meet it.

        Args:
            target: "activations" or "weights".
        """
        if target != WEIGHTS:
            return self.inference_seconds
        if self.reload_seconds is None:
            raise ValueError(
                "A fault in a weight stays until the weights are loaded anew, so Hardware needs reload_seconds. "
                "If they never are, give the time from one start of the device to the next."
            )
        return self.reload_seconds / 2

    def error_rate(self, target: str) -> float:
        """The chance that one inference finds a given bit flipped. It is the rate for `PerBit`.

        Args:
            target: "activations" or "weights".
        """
        per_bit_and_hour = self.fit_per_megabit / _BITS_PER_MEGABIT / _HOURS_PER_FIT
        return per_bit_and_hour * self.exposure_seconds(target) / _SECONDS_PER_HOUR

    def fit_per_bit(self, target: str) -> float:
        """How many inferences in 10⁹ hours find a given bit flipped.

        Args:
            target: "activations" or "weights".
        """
        return self.error_rate(target) * self.inferences_per_hour * _HOURS_PER_FIT


def check_positive(what: str, value: object) -> float:
    """The value as a plain float, if it is finite and above 0."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{what} must be a number above 0, not {value!r}.")
    if not 0 < float(value) < math.inf:
        raise ValueError(f"{what} must be finite and above 0, not {value!r}.")
    return float(value)
