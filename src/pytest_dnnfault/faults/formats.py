"""Number formats as they are stored, and their named bit fields."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ..errors import check_choice, check_integer

BitChoice = int | str | Iterable[int | str] | None
FIELDS = ("sign", "exponent", "mantissa")


@dataclass(frozen=True)
class NumberFormat:
    """From bit 0 up, a float holds its mantissa, its exponent and its sign. An integer has no mantissa."""

    name: str
    mantissa_bits: int = 0

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        if self.name != "bfloat16":
            return np.dtype(self.name)
        # This takes a second to import, and most models never need it.
        import ml_dtypes

        dtype: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
        return dtype

    @property
    def width(self) -> int:
        """In bits."""
        return 8 * self.dtype.itemsize

    @property
    def raw(self) -> np.dtype[Any]:
        """The unsigned integer type of the same storage."""
        return np.dtype(f"uint{self.width}")

    @property
    def fine_bits(self) -> int:
        """The low bits, which say little of a value's size: the mantissa, or all but an integer's top byte."""
        return self.mantissa_bits or self.width - 8

    @property
    def largest(self) -> float:
        """The value above which a float overflows. Integers saturate instead, so theirs is infinite."""
        if not self.mantissa_bits:
            return math.inf
        exponent_bits = self.width - 1 - self.mantissa_bits
        largest_exponent = 2 ** (exponent_bits - 1) - 1
        largest_mantissa = 2 - 2.0**-self.mantissa_bits
        return math.ldexp(largest_mantissa, largest_exponent)

    def field(self, name: str) -> range:
        """The bit numbers of one of the FIELDS."""
        check_choice("bit field", name, FIELDS)
        sign = self.width - 1
        is_float = self.mantissa_bits > 0
        if name == "sign" and (is_float or self.dtype.kind == "i"):
            return range(sign, self.width)
        if not is_float:
            raise ValueError(f"{self.dtype} has no {name} bits. Give bit numbers from 0 to {sign}.")
        if name == "exponent":
            return range(self.mantissa_bits, sign)
        return range(self.mantissa_bits)

    def select(self, choice: BitChoice) -> tuple[int, ...]:
        """The bit numbers meant by a number, a field's name, several of those, or None for all."""
        if choice is None:
            return tuple(range(self.width))
        if isinstance(choice, str) or not isinstance(choice, Iterable):
            choice = [choice]
        bits: set[int] = set()
        for item in choice:
            if isinstance(item, str):
                bits.update(self.field(item))
            else:
                bits.add(check_integer(f"The bit of a {self.dtype}", item, 0, self.width - 1))
        if not bits:
            raise ValueError("bits is empty. Leave it out to use every bit.")
        return tuple(sorted(bits))


FORMATS = {
    "float16": NumberFormat("float16", mantissa_bits=10),
    "bfloat16": NumberFormat("bfloat16", mantissa_bits=7),
    "float32": NumberFormat("float32", mantissa_bits=23),
    "float64": NumberFormat("float64", mantissa_bits=52),
    "int8": NumberFormat("int8"),
    "uint8": NumberFormat("uint8"),
}
# A quantized layer's bias. Anywhere else, such integers are sizes and positions, which no fault strikes.
BIAS_FORMAT = "int32"


def format_of(dtype: str) -> NumberFormat:
    """For the type of a site."""
    return NumberFormat(BIAS_FORMAT) if dtype == BIAS_FORMAT else FORMATS[dtype]


# TF32, in which GPUs multiply float32, keeps ten bits of the mantissa.
TF32_LAST_PLACE = 2.0**-10


def last_place(dtype: str) -> float:
    """One unit in the last place, as a share of the value; 0 for a type that is no float."""
    if dtype not in FORMATS or not FORMATS[dtype].mantissa_bits:
        return 0.0
    return 2.0 ** -FORMATS[dtype].mantissa_bits
