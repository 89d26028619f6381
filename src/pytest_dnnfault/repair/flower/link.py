"""The link to a deployment. The test process joins the server as a node of its own."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import httpx

from ..parties import Deployment
from ..transport.messages import Failure, Greeting, Parcel, RepairError, Total
from .connection import Connection, connected, trusting
from .messages import Hello, Opening, Refusal, Roster

# What the server may take for work of its own.
_SERVER_SECONDS = 60


@contextmanager
def linked(deployment: Deployment, badge: bytes, timeout: float) -> Iterator["FlowerLink"]:
    """A link whose clients have been found. They should all have the key of this `badge`."""
    token = Path(deployment.token).read_bytes().strip()
    opening = Opening(token, badge, deployment.clients, timeout)
    try:
        with connected(deployment.address, trusting(deployment.root_certificates)) as connection:
            yield FlowerLink(connection, opening)
    except httpx.HTTPError as error:
        raise RepairError(f"The server at {deployment.address} cannot be used: {error}") from error


class FlowerLink:
    """A `Link` to a server on another machine."""

    def __init__(self, connection: Connection, opening: Opening) -> None:
        self._connection = connection
        # The server waits for the clients once, and may need as long again to move and add their answers.
        self._patience = 2 * opening.timeout + _SERVER_SECONDS
        self._receive(Hello, _SERVER_SECONDS)
        connection.reply(opening)
        self._roster: Roster = self._receive(Roster, self._patience)

    def greetings(self) -> list[Greeting]:
        """Of the clients that the server found when the repair was opened."""
        return self._roster.greetings

    def deliver(self, parcel: Parcel) -> Total | Failure:
        """Send the parcel to the server, and wait for its report."""
        self._connection.reply(parcel)
        report: Total | Failure = self._receive(Total | Failure, self._patience)
        return report

    def _receive(self, expected: Any, timeout: float) -> Any:
        try:
            message = self._connection.receive(timeout)
        except TimeoutError:
            raise RepairError(
                f"The server has been silent for {timeout:g} s. "
                "It must be one that `python -m pytest_dnnfault.repair server` started."
            ) from None
        if isinstance(message, Refusal):
            raise RepairError(f"The server refused the repair: {message.cause}.")
        if not isinstance(message, expected):
            raise RepairError(f"The server sent a {type(message).__name__} out of turn.")
        return message
