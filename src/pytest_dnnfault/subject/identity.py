"""What a subject is at one moment. Nothing is reused unless all of it is still the same."""

from dataclasses import dataclass

from ..backends.protocol import Adapter, Computation
from ..data.samples import Samples
from ..digests import arrays_digest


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
        return cls(
            arrays_digest(adapter.state()), adapter.computation(), samples.digest(), adapter.arithmetic
        )

    def change_from(self, earlier: "Identity") -> str | None:
        """What differs: "data", "model" or nothing."""
        if self.data != earlier.data:
            return "data"
        if self != earlier:
            return "model"
        return None
