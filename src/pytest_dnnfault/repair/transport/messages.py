"""What the test process, the server and the nodes say to each other."""

from dataclasses import dataclass
from typing import Any, Protocol

from ...columns import Floats, Mask
from .fixed_point import Form
from .wire import travels


class RepairError(RuntimeError):
    """A client or the transport failed, so the repair has no result."""


@travels
@dataclass(frozen=True)
class Greeting:
    """How a node introduces itself."""

    name: str
    # New whenever the node starts, so that orders from before then do not count.
    nonce: bytes
    badge: bytes


@travels
@dataclass(frozen=True)
class Order:
    """A request, with what a node needs to see that it is new. Only key holders can read or make one."""

    repair: bytes
    number: int
    roster: list[Greeting]
    # New for every order. The check values of the answers follow from it.
    secret: bytes
    request: Any


@travels
@dataclass(frozen=True)
class Release:
    """Any other request gets the outline of its reply. This one asks for the values at these flags, in these steps."""

    steps: Floats
    flags: Mask


@travels
@dataclass(frozen=True)
class Farewell:
    """The repair is over, so a client can let go of its data."""


@travels
@dataclass(frozen=True)
class Parcel:
    """An order as the server sees it, with the parameters that it needs to add up the answers."""

    sealed_order: bytes
    parameters: bytes


@travels
@dataclass(frozen=True)
class Answer:
    """The outline or the values of one client's reply, encrypted."""

    values: bytes
    forms: list[Form]


@travels
@dataclass(frozen=True)
class Total:
    """The sum of all answers, still encrypted."""

    values: bytes
    forms: list[Form]
    bytes_received: int


@travels
@dataclass(frozen=True)
class Failure:
    """Why a client has no answer. An error can quote the data, so then the cause is sealed."""

    client: str
    cause: bytes
    sealed: bool = False

    @classmethod
    def of_silence(cls, client: str, timeout: float) -> "Failure":
        """Of a client that ran out of time."""
        return cls(client, f"it did not answer within {timeout:g} s".encode())


class Link(Protocol):
    """The server, as the test process sees it. Nothing that it returns is taken on trust."""

    def greetings(self) -> list[Greeting]:
        """Of the clients that take part."""

    def deliver(self, parcel: Parcel) -> Total | Failure:
        """Hand the parcel to every client, and add up their answers."""
