"""Cuts out of a large array the slices that are zero on every client, so that they do not travel.

A few steps of training leave much of a model as it was: the rows of an embedding whose tokens did not occur, pruned
channels, and the taps of a kernel that meet only padding. So each client flags, along each axis, the positions at which
it has a value, and only what lies at the flags of any client travels:

    0 0 0        rows     no, yes, yes
    0 4 0        columns  no, yes, yes        ->    4 0
    0 0 7                                           0 7

New weights go to the clients likewise, as a `Patch`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from ...columns import Array, Mask
from .fixed_point import Form
from .wire import travels

# About what one ciphertext holds. The flags of a smaller array would cost more than they save.
_FEWEST_VALUES = 12_000


def flags_of(arrays: Mapping[str, Array], forms: list[Form]) -> Mask:
    """One client's, for all axes of all arrays that are cropped."""
    flags = [np.zeros(0, bool)]
    for form in filter(_is_cropped, forms):
        flags += _by_axis(arrays[form.name] != 0)
    return np.concatenate(flags)


class Crop:
    """Of arrays of these forms, to the flags of all clients.

    Attributes:
        forms: Of the cropped arrays.
    """

    def __init__(self, forms: list[Form], flags: Mask) -> None:
        self._whole = forms
        # The flags by axis, of each array that loses anything.
        self._kept: dict[str, list[Mask]] = {}
        for form in filter(_is_cropped, forms):
            *by_axis, flags = np.split(flags, np.cumsum(form.shape))
            if _leaves_out_any(by_axis):
                self._kept[form.name] = by_axis
        self.forms = [self._cropped_form(form) for form in forms]

    def _cropped_form(self, form: Form) -> Form:
        if form.name not in self._kept:
            return form
        return replace(form, shape=[int(each.sum()) for each in self._kept[form.name]])

    def applied(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        """One client's arrays, cropped."""
        return {**arrays, **{name: _cut(arrays[name], kept) for name, kept in self._kept.items()}}

    def undone(self, cropped: Mapping[str, Array]) -> dict[str, Array]:
        """The sums of the cropped arrays, with their zeros put back."""
        arrays = dict(cropped)
        for form in self._whole:
            if form.name in self._kept:
                arrays[form.name] = np.zeros(form.shape, form.dtype)
                arrays[form.name][np.ix_(*self._kept[form.name])] = cropped[form.name]
        return arrays


@travels
@dataclass(frozen=True)
class Patch:
    """New values for an array: those at these flags by axis, or without flags all of them."""

    values: Array
    flags: list[Mask]

    @classmethod
    def between(cls, old: Array | None, new: Array) -> "Patch | None":
        """None if they are equal. `old` is None where it is not known."""
        if old is None:
            return cls(new, [])
        if new is old or not (differs := new != old).any():
            return None
        if new.size >= _FEWEST_VALUES and _leaves_out_any(flags := _by_axis(differs)):
            return cls(_cut(new, flags), flags)
        return cls(new, [])

    def applied(self, old: Array) -> Array:
        """The old array stays as it is."""
        if not self.flags:
            return self.values
        new = old.copy()
        new[np.ix_(*self.flags)] = self.values
        return new


def _is_cropped(form: Form) -> bool:
    return form.dtype == "float32" and len(form.shape) > 1 and form.size >= _FEWEST_VALUES


def _by_axis(is_set: Mask) -> list[Mask]:
    """For each axis, the positions along it at which anything is set."""
    flags = []
    for length in is_set.shape:
        flags.append(np.asarray(is_set.reshape(length, -1).any(1)))
        is_set = np.asarray(is_set.any(0))
    return flags


def _leaves_out_any(flags: list[Mask]) -> bool:
    return not all(each.all() for each in flags)


def _cut(array: Array, flags: list[Mask]) -> Array:
    for axis, kept in enumerate(flags):
        if not kept.all():
            array = array.compress(kept, axis)
    return array
