"""Notices a test set among a client's data, where it would steer the repair that it is to judge."""

from collections import Counter
from collections.abc import Iterator

from ..data.samples import Samples
from ..digests import arrays_digest
from .observation import BATCH_SIZE


class LeakCheck:
    """Inputs that occur twice in the test set are left out: such data has few values, and repeats by chance."""

    def __init__(self, test: Samples) -> None:
        self._count = len(test)
        self._digests = {digest for digest, uses in Counter(_digests(test)).items() if uses == 1}

    def refuse_in(self, samples: Samples, what: str) -> None:
        """Raise if most of the smaller of the two sets is in the other."""
        shared = len(self._digests.intersection(_digests(samples)))
        if 2 * shared > min(self._count, len(samples)):
            raise ValueError(
                f"Its {what} holds {shared:,} samples of the test set, so the final figures would flatter the "
                "repair. Keep the two apart. For a capture, give Client(capture, validation)."
            )


def _digests(samples: Samples) -> Iterator[str]:
    for batch in samples.batches(BATCH_SIZE):
        for row in range(len(batch)):
            # Text is held as objects, whose bytes are their addresses.
            parts = [array[row : row + 1] for array in batch.arrays]
            yield arrays_digest(
                ("", each.astype(bytes if each.dtype == object else "float32")) for each in parts
            )
