"""The forms of `p`: how likely a fault is at each site during one inference."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ..columns import Floats
from ..errors import check_choice, check_probability, listing
from .evidence import Setting

# Probabilities that add up to 1 can exceed it by rounding.
CERTAIN = 1 + 1e-12
_DIGITS = 3
# Of the last digit. A value that is short of a round figure by less is taken for that figure.
_ROUNDING = 1e-9


@dataclass(frozen=True)
class PerBit:
    """Each stored bit that the campaign covers meets a fault with the same probability.

    So a larger model, or a wider number format, meets more faults.

    Args:
        rate: The probability for one bit during one inference, such as 1e-15.
    """

    rate: float

    def __post_init__(self) -> None:
        object.__setattr__(self, "rate", check_probability("The rate per bit", self.rate))


@dataclass(frozen=True)
class PerInference:
    """An inference meets one fault with a given probability, which is spread over the sites by their size.

    Args:
        total: The probability of a fault at any of the campaign's sites during one inference.
    """

    total: float

    def __post_init__(self) -> None:
        object.__setattr__(self, "total", check_probability("The total per inference", self.total))


Probability = float | Mapping[str, float] | PerBit | PerInference


def site_probabilities(p: Probability, setting: Setting) -> Floats:
    """The chance that an inference meets a fault at each site."""
    names = [site.name for site in setting.sites]
    if isinstance(p, PerBit):
        result = p.rate * setting.stored_bits
    elif isinstance(p, PerInference):
        result = p.total * setting.bit_shares
    elif isinstance(p, Mapping):
        for name in p:
            check_choice("site in p", name, names)
        if missing := [name for name in names if name not in p]:
            raise ValueError(f"p gives no probability for {listing(missing)}. Give 0 to leave a site out.")
        result = np.array([check_probability(f"p for {name!r}", p[name]) for name in names])
    else:
        result = np.full(len(names), check_probability("p", p))
    if result.sum() > CERTAIN:
        raise ValueError(
            f"p={p!r} adds up to {result.sum():.3g} over {len(names)} sites, but an inference meets at most "
            f"one fault. The largest valid value is {scaled(p, 1 / result.sum())}."
        )
    return np.asarray(result, float)


def scaled(p: Probability, factor: float) -> str:
    """`p` times a factor, rounded down, as a user would write it."""
    if isinstance(p, Mapping):
        return f"{_rounded_down(factor)} times the given mapping"
    if isinstance(p, PerBit):
        return f"PerBit({_rounded_down(p.rate * factor)})"
    if isinstance(p, PerInference):
        return f"PerInference({_rounded_down(p.total * factor)})"
    return _rounded_down(p * factor)


def _rounded_down(value: float) -> str:
    """A limit that still holds as it is printed: 0.0019999 gives "0.00199"."""
    last_digit = 10 ** (np.floor(np.log10(value)) - (_DIGITS - 1))
    return f"{np.floor(value / last_digit + _ROUNDING) * last_digit:.{_DIGITS}g}"
