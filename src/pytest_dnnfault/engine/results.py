"""What an executor yields while it runs trials."""

from dataclasses import dataclass

from ..columns import Array, Ints
from ..faults.strikes import Struck


@dataclass(frozen=True)
class Finished:
    """The model's outputs in some trials. A trial that is never finished has its sample's clean outputs."""

    trials: Ints
    outputs: Array


Result = Finished | Struck
