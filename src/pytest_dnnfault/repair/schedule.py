"""Cuts a round's samples into batches, and the batches into the parts between exchanges."""

import numpy as np

from ..backends.learning import Training
from ..columns import Ints, ceil_div

MOST_EXCHANGES = 100
# With more, a client drifts so far towards its own classes that the average of all is of little use.
_STEPS_PER_EXCHANGE = 6
# Batch norm cannot train on one sample.
_SMALLEST_BATCH = 2


def exchanges_for(samples: int, training: Training) -> int:
    """How many a client would like in a round with so many samples."""
    steps = training.local_epochs * samples / training.batch_size
    return min(max(1, round(steps / _STEPS_PER_EXCHANGE)), MOST_EXCHANGES)


def batches_by_part(rows: Ints, training: Training, parts: int, rng: np.random.Generator) -> list[list[Ints]]:
    """Every part has a batch, for which a client with very few samples repeats some.

    Batches are of even size: a last one of a few samples would jolt the weights just before they are sent.
    """
    steps = max(round(len(rows) / training.batch_size), ceil_div(parts, training.local_epochs))
    count = max(len(rows), steps * min(_SMALLEST_BATCH, training.batch_size))
    batches: list[Ints] = []
    for _ in range(training.local_epochs):
        batches += np.array_split(np.resize(rng.permutation(rows), count), steps)
    return [[batches[number] for number in part] for part in np.array_split(np.arange(len(batches)), parts)]
