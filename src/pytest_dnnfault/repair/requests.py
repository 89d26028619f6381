"""What the rounds ask of the clients. Each kind of request has its kind of reply."""

from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

from ..backends.learning import Training
from ..columns import Array, Ints
from .copying import KnownAnswer
from .refit import FeatureSums, FeatureView
from .replies import Census, Extremes, HeadTrial, Lacking, Statistics, Tallies, Update, Validation
from .sampling import Sampling
from .transport.cropping import Patch
from .transport.wire import travels

Reply = TypeVar("Reply")

travels(Training)


@dataclass(frozen=True)
class Request(Generic[Reply]):
    """It is about the weights that the client was last given."""

    reply_type: ClassVar[type]


@travels
@dataclass(frozen=True)
class Errand:
    """A request, with those weights that have changed since the last one, by their position as text."""

    request: Request[Any]
    weights: dict[str, Patch]


@travels
@dataclass(frozen=True)
class CompareWeights(Request[Lacking]):
    """Comes first: which of the weights with these digests does your own model lack?"""

    shapes: list[list[int]]
    digests: list[str]
    reply_type = Lacking


@travels
@dataclass(frozen=True)
class TakeCensus(Request[Census]):
    """Opens a repair on these terms: how much data do you have?

    Attributes:
        roles: Of the weights.
        training: None where it holds functions, which do not travel.
        known_answer: The client's model must give it.
        by_client: Whether each validation also has the client's own figures.
    """

    roles: list[str]
    training: Training | None
    known_answer: KnownAnswer | None
    by_client: bool
    reply_type = Census


@travels
@dataclass(frozen=True)
class Examine(Request[Tallies]):
    """For a diagnosis: how does the model do on each class of your training and validation data?"""

    reply_type = Tallies


@travels
@dataclass(frozen=True)
class Validate(Request[Validation]):
    """How does the model do on your validation data: on all of it, and on the classes in focus?"""

    focus: list[int]
    reply_type = Validation


@travels
@dataclass(frozen=True)
class Train(Request[Update]):
    """Train on one of the equal `parts` of a round. The first part chooses the round's samples.

    Attributes:
        sampling: How it chooses them.
        seed: The same for all parts of a round.
        part: From 0.
        parts: One for each exchange of the round.
        samples_per_round: Of all clients together.
        class_counts: Of all clients together. With them, batch norm and the loss allow for the client's skew.
    """

    sampling: Sampling
    seed: list[int]
    part: int
    parts: int
    samples_per_round: int
    class_counts: Ints | None
    reply_type = Update


@travels
@dataclass(frozen=True)
class Measure(Request[Statistics]):
    """What do the batch norms get from your training data? `samples_per_round` is of all clients together."""

    samples_per_round: int
    reply_type = Statistics


@travels
@dataclass(frozen=True)
class FindRanges(Request[Extremes]):
    """For hardening: how far do the activations go on your data?

    Attributes:
        known_answer: The client's model must give it.
        plain: As the subject was made, since that decides its sites.
        kinds: Of all sites. Their names may differ from one process to another.
        places: Each as the position of its site, and whether it is before that.
    """

    known_answer: KnownAnswer | None
    plain: bool
    kinds: list[str]
    places: list[tuple[int, bool]]
    reply_type = Extremes


@travels
@dataclass(frozen=True)
class SumFeatures(Request[FeatureSums]):
    """Starts a refit in this view: what are the sum and the scatter of your features?"""

    view: FeatureView
    reply_type = FeatureSums


@travels
@dataclass(frozen=True)
class TryHead(Request[HeadTrial]):
    """A step of a refit: how does the head do with this correction?"""

    correction: Array
    focus: list[int]
    reply_type = HeadTrial
