"""The test process's end of the transport: it seals orders, and accepts only the true sum of their answers."""

import secrets

from ...columns import Array
from ...errors import listing
from ..vectors import unflattened
from .checks import Checks
from .encryption import Key, NoKey, WrongKeyError
from .messages import Failure, Greeting, Link, Order, Parcel, RepairError
from .wire import encode


class Session:
    """One repair's talk with its clients.

    Attributes:
        names: The clients, in the order of the roster.
        bytes_sent: What they have sent and received so far.
    """

    def __init__(self, link: Link, key: Key | NoKey, expected: int) -> None:
        self._link = link
        self._key = key
        self._roster = _roster(link.greetings(), expected)
        self._repair = secrets.token_bytes()
        self._orders = 0
        self.names = [greeting.name for greeting in self._roster]
        self.bytes_sent = 0

    def exchange(self, request: object) -> dict[str, Array]:
        """The sum of all clients' replies to a request."""
        self._orders += 1
        order = Order(self._repair, self._orders, self._roster, secret=secrets.token_bytes(), request=request)
        parcel = Parcel(self._key.seal(encode(order)), self._key.parameters)
        total = self._link.deliver(parcel)
        if isinstance(total, Failure):
            raise RepairError(f"Client {total.client!r} failed: {self._cause(total)}")
        clients = len(self._roster)
        values = Checks(order.secret, total.shapes).verified(self._key.decrypt(total.values), clients)
        if values is None:
            raise RepairError(
                "The server's sum fails its check: it answers an earlier order, lacks a client, counts one twice, "
                "or was altered."
            )
        self.bytes_sent += clients * len(parcel.sealed_order) + total.bytes_received
        return unflattened(values, total.shapes)

    def _cause(self, failure: Failure) -> str:
        try:
            cause = self._key.unseal(failure.cause) if failure.sealed else failure.cause
        except WrongKeyError:
            return "its error is sealed with another key"
        return cause.decode(errors="replace")


def _roster(greetings: list[Greeting], expected: int) -> list[Greeting]:
    # By length first, so that "client 2" comes before "client 10".
    roster = sorted(greetings, key=lambda greeting: (len(greeting.name), greeting.name))
    names = [greeting.name for greeting in roster]
    if len(names) != expected or len(set(names) - {"server"}) != expected:
        raise RepairError(
            f"Expected {expected} clients with different names, other than 'server', "
            f"but {len(names)} joined: {listing(names)}."
        )
    return roster
