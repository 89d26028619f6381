"""The test process's end of the transport: it seals orders, and accepts only the true sum of their answers."""

import secrets

from ...columns import Array, Ints
from ...errors import check_integer, listing
from . import fixed_point
from .checks import Checks
from .cropping import Crop
from .encryption import MOST_CLIENTS, Key, NoKey, WrongKeyError
from .fixed_point import Form
from .messages import Failure, Farewell, Greeting, Link, Order, Parcel, Release, RepairError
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
        outline, forms = self._sum_for(request)
        steps, flags = fixed_point.steps_and_flags(outline, forms)
        slots, _ = self._sum_for(Release(steps, flags))
        crop = Crop(forms, flags)
        return crop.undone(fixed_point.unpacked(slots, crop.forms, steps))

    def close(self) -> None:
        """After the last exchange."""
        self._sum_for(Farewell())

    def _sum_for(self, request: object) -> tuple[Ints, list[Form]]:
        self._orders += 1
        order = Order(self._repair, self._orders, self._roster, secret=secrets.token_bytes(), request=request)
        parcel = Parcel(self._key.seal(encode(order)), self._key.parameters)
        total = self._link.deliver(parcel)
        if isinstance(total, Failure):
            raise RepairError(f"Client {total.client!r} failed: {self._cause(total)}")
        clients = len(self._roster)
        values = Checks(order.secret, total.forms).verified(self._key.decrypt(total.values), clients)
        if values is None:
            raise RepairError(
                "The server's sum fails its check: it answers an earlier order, lacks a client, counts one twice, "
                "or was altered."
            )
        self.bytes_sent += clients * len(parcel.sealed_order) + total.bytes_received
        return values, total.forms

    def _cause(self, failure: Failure) -> str:
        try:
            cause = self._key.unseal(failure.cause) if failure.sealed else failure.cause
        except WrongKeyError:
            return "its error is sealed with another key"
        return cause.decode(errors="replace")


def _roster(greetings: list[Greeting], expected: int) -> list[Greeting]:
    check_integer("The number of clients", expected, 1, MOST_CLIENTS)
    # By length first, so that "client 2" comes before "client 10".
    roster = sorted(greetings, key=lambda greeting: (len(greeting.name), greeting.name))
    names = [greeting.name for greeting in roster]
    if len(names) != expected or len(set(names) - {"server"}) != expected:
        raise RepairError(
            f"Expected {expected} clients with different names, other than 'server', "
            f"but {len(names)} joined: {listing(names)}."
        )
    return roster
