"""How a node and the server meet, and how one of our messages becomes the content of one of Flower's.

In Flower only the server can ask. It says `Hello` to each new node. A client replies with its `Greeting`, and a test
process with an `Opening`. From then on the test process gives each parcel as its reply to the server's last report.
"""

import time
from dataclasses import dataclass
from typing import Any

from flwr.app import Array, ArrayRecord, RecordDict

from ..transport.messages import Greeting
from ..transport.wire import decode, encode, travels

# A look costs the server some milliseconds.
_SHORTEST_PAUSE_SECONDS = 0.02
_LONGEST_PAUSE_SECONDS = 1.0
_PAUSE_SHARE = 0.2
_NAME = "record"


@travels
@dataclass(frozen=True)
class Hello:
    """Asks a node who it is."""


@travels
@dataclass(frozen=True)
class Opening:
    """A test process asks for a repair with so many clients, each of which has `timeout` seconds to answer."""

    token: bytes
    badge: bytes
    clients: int
    timeout: float


@travels
@dataclass(frozen=True)
class Roster:
    """The clients that the server has found for a repair."""

    greetings: list[Greeting]


@travels
@dataclass(frozen=True)
class Refusal:
    """Why the server does not start a repair, or go on with it."""

    cause: str


def pause(since: float) -> None:
    """Before the next look for a message. One who has waited long, by `time.monotonic`, looks less often."""
    waited = time.monotonic() - since
    time.sleep(min(_SHORTEST_PAUSE_SECONDS + _PAUSE_SHARE * waited, _LONGEST_PAUSE_SECONDS))


def to_content(message: object) -> RecordDict:
    """The message's bytes, as Flower's one array."""
    # Flower sends arrays in chunks, so their size is not limited.
    data = encode(message)
    array = Array("uint8", (len(data),), "bytes", data)
    return RecordDict({_NAME: ArrayRecord({_NAME: array})})


def from_content(content: RecordDict) -> Any:
    """The inverse of `to_content`."""
    return decode(content.array_records[_NAME][_NAME].data)
