"""Cuts out of a large array the slices that are zero on every client, so that they are not encrypted.

A few steps of training leave much of a model as it was: the rows of an embedding whose tokens did not occur, pruned
channels, and the taps of a kernel that meet only padding. So each client flags, along each axis, the positions at which
it has a value, and only what lies at the flags of any client travels:

    0 0 0        rows     no, yes, yes
    0 4 0        columns  no, yes, yes        ->    4 0
    0 0 7                                           0 7
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ...columns import Array, Mask
from .fixed_point import Form

# About what one ciphertext holds. The flags of a smaller array would cost more than they save.
_FEWEST_VALUES = 12_000


def flags_of(arrays: Mapping[str, Array], forms: list[Form]) -> Mask:
    """One client's, for all axes of all arrays that are cropped."""
    flags = [np.zeros(0, bool)]
    for form in filter(_is_cropped, forms):
        is_set = arrays[form.name] != 0
        for length in form.shape:
            flags.append(is_set.reshape(length, -1).any(1))
            is_set = is_set.any(0)
    return np.concatenate(flags)


class Crop:
    """Of arrays of these forms, to the flags of all clients.

    Attributes:
        forms: Of the cropped arrays.
    """

    def __init__(self, forms: list[Form], flags: Mask) -> None:
        self._whole = forms
        # For each axis of an array that loses anything, the positions that it keeps.
        self._kept: dict[str, list[Array]] = {}
        for form in filter(_is_cropped, forms):
            *by_axis, flags = np.split(flags, np.cumsum(form.shape))
            if not all(each.all() for each in by_axis):
                self._kept[form.name] = [np.flatnonzero(each) for each in by_axis]
        self.forms = [self._cropped_form(form) for form in forms]

    def _cropped_form(self, form: Form) -> Form:
        if form.name not in self._kept:
            return form
        return replace(form, shape=[len(positions) for positions in self._kept[form.name]])

    def applied(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        """One client's arrays, cropped."""
        return {**arrays, **{name: arrays[name][np.ix_(*kept)] for name, kept in self._kept.items()}}

    def undone(self, cropped: Mapping[str, Array]) -> dict[str, Array]:
        """The sums of the cropped arrays, with their zeros put back."""
        arrays = dict(cropped)
        for form in self._whole:
            if form.name in self._kept:
                arrays[form.name] = np.zeros(form.shape, form.dtype)
                arrays[form.name][np.ix_(*self._kept[form.name])] = cropped[form.name]
        return arrays


def _is_cropped(form: Form) -> bool:
    return form.dtype == "float32" and len(form.shape) > 1 and form.size >= _FEWEST_VALUES
