"""Arrays as whole numbers, which encryption adds up exactly.

All clients must count an array in the same step, and no step suits every model. So a reply travels in two parts.
First comes an outline, with the sizes of its arrays and their flags for `cropping`. The sums of the sizes give
each array the finest step at which its sum cannot overflow:

    largest value on three clients   0.02, 0.01, 0.03
    their sum, over 30,000 levels    2e-6
    the next power of two            2**-18

An array that is zero on every client gets no step, and does not travel.

| dtype   | A slot holds                                    | The sum                      |
|---------|-------------------------------------------------|------------------------------|
| float32 | three values                                    | has 15 bits and a sign       |
| float64 | one value                                       | has 46 bits and a sign       |
| int64   | one value                                       | is exact                     |
| bool    | zero, or a random number that hides who set it  | is true if any client's was  |
"""

import math
import secrets
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ...columns import NOTHING, Array, Floats, Ints, Mask, ceil_div
from .encryption import MODULUS, centred
from .wire import travels

# Both leave room for the rounding of each client.
_LEVELS = {"float32": 30_000, "float64": 2**46}
_LANES = 3
_LANE_BITS = 16
# A size is written in digits of this base, whose units cover all of float32.
_BASE = 2.0**32
_UNITS = _BASE ** np.arange(-5, 5)
_LARGEST = _BASE * _UNITS[-1]


@travels
@dataclass(frozen=True)
class Form:
    """What the server may know of an array."""

    name: str
    dtype: str
    shape: list[int]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def slots(self) -> int:
        return ceil_div(self.size, _LANES) if self.dtype == "float32" else self.size


def forms_of(arrays: Mapping[str, Array]) -> list[Form]:
    """In the order in which the arrays travel."""
    return [Form(name, array.dtype.name, list(array.shape)) for name, array in arrays.items()]


def outline_of(arrays: Mapping[str, Array], flags: Mask) -> Ints:
    """The slots of the first part: the digits of each array's largest value, and then the flags."""
    sizes = np.array([_size_of(name, array) for name, array in arrays.items()], float)
    digits = np.asarray(np.floor(sizes[:, None] / _UNITS) % _BASE, np.int64)
    return np.concatenate([digits.ravel(), _hidden(flags)])


def _size_of(name: str, array: Array) -> float:
    # The sum of the sizes would tell how many clients have a true value.
    if array.dtype == bool:
        return 1.0
    size = float(np.abs(array).max(initial=0))
    if not size < _LARGEST:
        raise ValueError(
            f"Its {name.partition('.')[0]} holds NaN or infinity. Check its data, or lower the learning rate."
        )
    return size


def steps_and_flags(summed_outlines: Ints, forms: list[Form]) -> tuple[Floats, Mask]:
    """A step for each array, which is zero for one that need not travel, and the flags that any client set."""
    digits, flags = np.split(summed_outlines, [len(forms) * len(_UNITS)])
    sizes = digits.reshape(len(forms), len(_UNITS)) @ _UNITS
    steps = np.array([_step(size, form.dtype) for size, form in zip(sizes, forms, strict=True)])
    return steps, _any_set(flags)


def _step(size: float, dtype: str) -> float:
    if size == 0:
        return 0.0
    if dtype not in _LEVELS:
        return 1.0
    _, exponent = math.frexp(size / _LEVELS[dtype])
    return math.ldexp(1, exponent)


def packed(arrays: Mapping[str, Array], steps: Floats) -> Ints:
    """The slots of the second part."""
    pieces = [_slots(array.ravel(), step) for array, step in zip(arrays.values(), steps, strict=True) if step]
    return np.concatenate([NOTHING, *pieces])


def _slots(values: Array, step: float) -> Ints:
    if values.dtype == bool:
        return _hidden(values)
    whole = np.rint(values / np.float64(step)).astype(np.int64)
    if values.dtype != np.float32:
        return np.asarray(whole)
    lanes = np.pad(whole, (0, -len(whole) % _LANES)).reshape(_LANES, -1)
    return np.asarray(sum(lane << (_LANE_BITS * number) for number, lane in enumerate(lanes)))


def unpacked(slots: Ints, forms: list[Form], steps: Floats) -> dict[str, Array]:
    """The sums of the arrays, from the sum of the clients' second parts."""
    arrays = {}
    start = 0
    for form, step in zip(forms, steps, strict=True):
        if step:
            values = _values(slots[start : start + form.slots], form, step)
            start += form.slots
        else:
            values = np.zeros(form.size, form.dtype)
        arrays[form.name] = values.reshape(form.shape)
    return arrays


def _values(slots: Ints, form: Form, step: float) -> Array:
    if form.dtype == "bool":
        return _any_set(slots)
    if form.dtype != "float32":
        return np.asarray(slots * step, form.dtype)
    lanes = []
    for _ in range(_LANES):
        lanes.append(slots.astype(np.int16))
        slots = (slots - lanes[-1]) >> _LANE_BITS
    return np.asarray(np.concatenate(lanes)[: form.size] * step, np.float32)


def _hidden(flags: Mask) -> Ints:
    noise = np.frombuffer(secrets.token_bytes(8 * len(flags)), np.int64)
    return centred(noise * flags)


def _any_set(sums: Ints) -> Mask:
    return np.asarray(sums % MODULUS != 0)
