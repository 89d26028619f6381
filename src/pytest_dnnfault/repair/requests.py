"""What the rounds ask of the clients. Each kind of request has its kind of reply.

A request brings the weights that it is about, so a client keeps no state between two of them.
"""

from dataclasses import dataclass
from typing import ClassVar, Generic, TypeVar

from ..backends.learning import Training
from ..columns import Array
from .copying import KnownAnswer
from .refit import FeatureSums, FeatureView
from .replies import Census, HeadTrial, Update, Validation
from .sampling import Sampling
from .transport.wire import travels

Reply = TypeVar("Reply")

travels(Training)


@dataclass(frozen=True)
class Request(Generic[Reply]):
    """`weights` is the vector of `copying.weights_of`."""

    weights: Array
    reply_type: ClassVar[type]


@travels
@dataclass(frozen=True)
class TakeCensus(Request[Census]):
    """Opens a repair: how does the model do on your data, and how much of it is there?"""

    # None where it holds functions, which do not travel.
    training: Training | None
    known_answer: KnownAnswer | None
    reply_type = Census


@travels
@dataclass(frozen=True)
class Validate(Request[Validation]):
    """How do these weights do on your validation data?"""

    reply_type = Validation


@travels
@dataclass(frozen=True)
class Train(Request[Update]):
    """Validate these weights, and then train from them for one round."""

    training: Training | None
    sampling: Sampling
    seed: list[int]
    # Of all clients together.
    samples_per_round: int
    reply_type = Update


@travels
@dataclass(frozen=True)
class SumFeatures(Request[FeatureSums]):
    """Starts a refit: what are the class sums and the scatter of your features?"""

    view: FeatureView
    reply_type = FeatureSums


@travels
@dataclass(frozen=True)
class TryHead(Request[HeadTrial]):
    """A step of a refit: how does this head do on your features?"""

    view: FeatureView
    head: Array
    reply_type = HeadTrial
