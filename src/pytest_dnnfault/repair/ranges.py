"""The ranges of a model's activations over all clients' data, from flags alone.

Clients can only add up, and a maximum is no sum. So each flags every level of a fixed ladder that its values pass,
upwards and downwards. Only the union of the flags is read, which tells the widest range and not whose it is.
"""

from collections.abc import Sequence

import numpy as np

from ..backends.bounds import Place, Range
from ..columns import Mask
from ..data.samples import Samples
from ..remedies.calibration import ranges_in, rewriting_of
from ..subject.subject import Subject

# Each is 9% above the one before.
_MAGNITUDES = 2.0 ** np.arange(-32, 64, 1 / 8)
_LEVELS = np.concatenate([[-np.inf], -_MAGNITUDES[::-1], [0], _MAGNITUDES, [np.inf]])


def levels_passed(subject: Subject, samples: Sequence[Samples], places: Sequence[Place]) -> Mask:
    """One client's flags: by place, for its negated lowest and its highest value, and by level."""
    with subject.examiner.examined() as examination:
        batches = (batch for each in samples for batch in each.batches(examination.engine.batch_size))
        ranges = ranges_in(examination, rewriting_of(subject), batches, places)
    passed = np.zeros((len(places), 2, len(_LEVELS) - 1), bool)
    for number, place in enumerate(places):
        if place in ranges:
            low, high = ranges[place]
            passed[number] = np.greater.outer([-low, high], _LEVELS[:-1])
    return passed


def ranges_of(passed: Mask, places: Sequence[Place]) -> dict[Place, Range]:
    """Each end is the first level that no client passed."""
    ends = _LEVELS[passed.sum(2)].tolist()
    return {
        place: (-negated_low, high)
        for place, (negated_low, high), flags in zip(places, ends, passed, strict=True)
        if flags.any()
    }
