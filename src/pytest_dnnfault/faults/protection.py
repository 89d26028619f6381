"""What a memory's check bits do about the flips in one word."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.special import binom

from ..columns import Ints, Mask
from ..errors import check_choice, check_integer, unknown
from .sites import Site, is_selected

ECC = "ecc"
PARITY = "parity"
DUPLICATE = "duplicate"
MECHANISMS = (ECC, PARITY, DUPLICATE)
WORD_BITS = 64
_WIDEST_WORD = 512

# Mechanisms by the names or globs of sites. None stands for no protection.
ProtectionChoice = Mapping[str, str | None] | None


class Shares(NamedTuple):
    """Of the faults in a word. They add up to 1."""

    corrected: float
    detected: float
    passed: float


@dataclass(frozen=True)
class Protection:
    """A mechanism, or None, on words of so many bits."""

    mechanism: str | None
    word_bits: int

    @property
    def check_bits(self) -> int:
        """What each word stores besides its data."""
        if self.mechanism == ECC:
            # A Hamming code numbers every bit of the word, and one more bit tells two flips from one.
            hamming = next(bits for bits in range(1, self.word_bits) if 2**bits > self.word_bits + bits)
            return hamming + 1
        return {None: 0, PARITY: 1, DUPLICATE: self.word_bits}[self.mechanism]

    @property
    def checks(self) -> int:
        """The parities or comparisons that one read of a word takes."""
        return 1 if self.mechanism == DUPLICATE else self.check_bits

    def corrects(self, flips: Ints) -> Mask:
        """For words with so many flips, in data and check bits together."""
        return np.asarray((flips == 1) & (self.mechanism == ECC))

    def detects(self, flips: Ints) -> Mask:
        """The same, for ECC and parity. Three flips or more can look like one to ECC."""
        if self.mechanism == ECC:
            return np.asarray(flips == 2)
        return np.asarray((flips % 2 == 1) & (self.mechanism == PARITY))

    def shares(self, flips: int, error_rate: float) -> Shares:
        """For a fault of so many flips, when each other bit of its word has flipped with this chance."""
        if self.mechanism is None:
            return Shares(0.0, 0.0, 1.0)
        if self.mechanism == DUPLICATE:
            # It passes only if the copy has the very same flips.
            return Shares(0.0, 1 - error_rate**flips, error_rate**flips)
        others = np.arange(self.word_bits + self.check_bits - flips + 1)
        chances = binom(others[-1], others) * error_rate**others * (1 - error_rate) ** others[::-1]
        corrected = self.corrects(flips + others)
        detected = self.detects(flips + others)
        return Shares(
            *(float(chances[each].sum()) for each in (corrected, detected, ~(corrected | detected)))
        )


def check_word_bits(word_bits: int) -> int:
    """A word holds whole values of any format up to its width."""
    check_integer("word_bits", word_bits, 8, _WIDEST_WORD)
    if word_bits & (word_bits - 1):
        raise ValueError(f"word_bits must be a power of two, without the check bits, not {word_bits}.")
    return int(word_bits)


def mechanisms_of(sites: Sequence[Site], choice: ProtectionChoice) -> list[str | None]:
    """Each site's. Of several names or globs that match it, the last counts."""
    if not isinstance(choice, Mapping | None):
        raise TypeError(
            f'protection maps names or globs to mechanisms, as {{"*": "ecc"}} does, not {choice!r}.'
        )
    mechanisms: list[str | None] = [None] * len(sites)
    # These sites have been selected already, so globs match them all.
    selected = [replace(site, by_name_only=False) for site in sites]
    numbers = {site.name: number for number, site in enumerate(sites)}
    for pattern, mechanism in (choice or {}).items():
        check_choice("protection", mechanism, (*MECHANISMS, None))
        if pattern in numbers:
            matched = [numbers[pattern]]
        else:
            matched = [number for number, site in enumerate(selected) if is_selected(site, [str(pattern)])]
        if not matched:
            raise unknown("site in protection", pattern, numbers)
        for number in matched:
            mechanisms[number] = mechanism
    return mechanisms
