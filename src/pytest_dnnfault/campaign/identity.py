"""What a subject is at one moment. Nothing is reused unless all of it is still the same."""

from dataclasses import dataclass

from ..frameworks.interface import Adapter, Computation
from ..frameworks.samples import Samples
from .fingerprint import data_digest, weights_digest


@dataclass(frozen=True)
class Identity:
    """Digests of the values themselves, which are equal in every process. `arithmetic` has the rounding settings."""

    weights: str
    computation: Computation
    data: str
    arithmetic: str

    @classmethod
    def of(cls, adapter: Adapter, samples: Samples) -> "Identity":
        """It costs one forward pass of one sample, and a read of the weights and the data."""
        return cls(weights_digest(adapter), adapter.computation(), data_digest(samples), adapter.arithmetic)

    def change_from(self, earlier: "Identity") -> str | None:
        """What differs, in words."""
        if self.data != earlier.data:
            return "data"
        return None if self == earlier else "model"
