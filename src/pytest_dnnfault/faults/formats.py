"""Number formats as they are stored, and their named bit fields."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from ..errors import check_choice, check_integer

BitChoice = int | str | Iterable[int | str] | None
FIELDS = ("sign", "exponent", "mantissa")


@dataclass(frozen=True)
class NumberFormat:
    dtype: np.dtype[Any]
    mantissa_bits: int = 0

    @property
    def width(self) -> int:
        return 8 * self.dtype.itemsize

    @property
    def raw(self) -> np.dtype[Any]:
        """The unsigned integer type of the same storage."""
        return np.dtype(f"uint{self.width}")

    @property
    def largest(self) -> float:
        """The value above which a float overflows. Integers saturate instead, so theirs is infinite."""
        if not self.mantissa_bits:
            return math.inf
        exponent_bits = self.width - 1 - self.mantissa_bits
        return math.ldexp(2 - 2.0**-self.mantissa_bits, 2 ** (exponent_bits - 1) - 1)

    def field(self, name: str) -> range:
        check_choice("bit field", name, FIELDS)
        sign = self.width - 1
        if self.mantissa_bits:
            fields = (range(sign, self.width), range(self.mantissa_bits, sign), range(self.mantissa_bits))
            return fields[FIELDS.index(name)]
        if name == "sign" and self.dtype.kind == "i":
            return range(sign, self.width)
        raise ValueError(f"{self.dtype} has no {name} bits. Give bit numbers from 0 to {sign}.")

    def select(self, choice: BitChoice) -> tuple[int, ...]:
        """The bit numbers meant by a number, a field's name, several of those, or None for all."""
        if choice is None:
            return tuple(range(self.width))
        bits: set[int] = set()
        for item in choice if isinstance(choice, Iterable) and not isinstance(choice, str) else [choice]:
            if isinstance(item, str):
                bits.update(self.field(item))
            else:
                bits.add(check_integer(f"The bit of a {self.dtype}", item, 0, self.width - 1))
        if not bits:
            raise ValueError("bits is empty. Leave it out to use every bit.")
        return tuple(sorted(bits))


FORMATS = {
    "float16": NumberFormat(np.dtype(np.float16), 10),
    "bfloat16": NumberFormat(np.dtype(ml_dtypes.bfloat16), 7),
    "float32": NumberFormat(np.dtype(np.float32), 23),
    "float64": NumberFormat(np.dtype(np.float64), 52),
    "int8": NumberFormat(np.dtype(np.int8)),
    "uint8": NumberFormat(np.dtype(np.uint8)),
}


def last_place(dtype: str) -> float:
    """One unit in the last place, as a share of the value; 0 for a type that is no float."""
    if dtype not in FORMATS or not FORMATS[dtype].mantissa_bits:
        return 0.0
    return 2.0 ** -FORMATS[dtype].mantissa_bits
