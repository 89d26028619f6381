"""What the rounds ask of the clients."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..frameworks.learning import Array
from .transport.records import record

# Counts travel in this unit, far inside the range that encryption can add up.
COUNT_UNIT = 2.0**-10

Sums = dict[str, Array]


@record
@dataclass(frozen=True)
class Request:
    """What every client is to do. Their answers come back added up."""

    fields: dict[str, Any]
    arrays: dict[str, Array] = field(default_factory=dict)


def counted(sums: Array) -> Array:
    return np.asarray(np.rint(sums / COUNT_UNIT).astype(np.int64))
