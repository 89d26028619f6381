"""A client's end of the transport: it opens an order, has it carried out, and encrypts the reply."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from ...columns import Array
from ..vectors import flattened
from .checks import Checks
from .encryption import Key, NoKey, WrongKeyError
from .messages import Answer, Failure, Greeting, Order, Parcel
from .wire import decode


@dataclass(frozen=True)
class Seat:
    """A client's position in a roster of so many."""

    position: int
    clients: int


class Worker(Protocol):
    """Does a client's work during one repair."""

    def answer(self, request: Any, seat: Seat) -> dict[str, Array]:
        """The reply to a request, as named arrays that can be added to other clients'."""


class ClientNode:
    """Answers each order at most once.

    `start_worker` is called anew for each repair, so a repair sees the client's data as it is then.
    """

    def __init__(self, name: str, key: Key | NoKey, start_worker: Callable[[], Worker]) -> None:
        self.greeting = Greeting(name, nonce=secrets.token_bytes(), badge=key.badge)
        self._key = key
        self._start_worker = start_worker
        self._last_numbers: dict[bytes, int] = {}
        # Holds one repair at most, since a worker holds a data set.
        self._workers: dict[bytes, Worker] = {}

    def answer(self, parcel: Parcel) -> Answer | Failure:
        """An error becomes a Failure, so that the test process learns its cause."""
        if self._key.parameters and not parcel.parameters:
            return self._refusal("it has a key, and does not answer unencrypted")
        if parcel.parameters and not self._key.parameters:
            return self._refusal("it has no key")
        try:
            order = decode(self._key.unseal(parcel.sealed_order))
            if not self._is_new(order):
                return self._refusal("it was sent an old order, or one for other nodes")
            self._last_numbers[order.repair] = order.number
            return self._carry_out(order)
        except WrongKeyError:
            return self._refusal("its key is not the federation's")
        except (Exception, SystemExit) as error:
            cause = f"{type(error).__name__}: {error}".encode()
            return Failure(self.greeting.name, self._key.seal(cause), sealed=True)

    def _is_new(self, order: Order) -> bool:
        return self.greeting in order.roster and order.number > self._last_numbers.get(order.repair, 0)

    def _carry_out(self, order: Order) -> Answer:
        if order.repair not in self._workers:
            self._workers.clear()
            self._workers[order.repair] = self._start_worker()
        seat = Seat(order.roster.index(self.greeting), len(order.roster))
        reply = self._workers[order.repair].answer(order.request, seat)
        shapes = {name: list(np.shape(array)) for name, array in reply.items()}
        values = flattened(reply).astype(float, copy=False)
        checked = Checks(order.secret, shapes).appended(values, seat.position)
        return Answer(self._key.encrypt(checked, seat.clients), shapes)

    def _refusal(self, cause: str) -> Failure:
        return Failure(self.greeting.name, cause.encode())
