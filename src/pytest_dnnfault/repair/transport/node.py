"""A client's end of the transport: it opens an order, has it carried out, and encrypts the reply."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from ...columns import NOTHING, Array
from . import fixed_point
from .checks import Checks
from .cropping import Crop, flags_of
from .encryption import Key, NoKey, WrongKeyError
from .messages import Answer, Failure, Farewell, Greeting, Order, Parcel, Release
from .wire import decode

# A worker holds a data set, and a test process that is killed says no farewell.
_MOST_REPAIRS = 4


@dataclass(frozen=True)
class Seat:
    """A client's position in a roster of so many."""

    position: int
    clients: int


class Worker(Protocol):
    """Does a client's work during one repair."""

    def answer(self, request: Any, seat: Seat) -> dict[str, Array]:
        """The reply to a request, as named arrays that can be added to other clients'."""


@dataclass
class _Job:
    """A repair that is under way. The outline of `reply` has been sent, and its values have not."""

    worker: Worker
    reply: dict[str, Array] = field(default_factory=dict)

    @property
    def forms(self) -> list[fixed_point.Form]:
        return fixed_point.forms_of(self.reply)


class ClientNode:
    """Answers each order at most once.

    `start_worker` is called anew for each repair, so a repair sees the client's data as it is then.
    """

    def __init__(self, name: str, key: Key | NoKey, start_worker: Callable[[], Worker]) -> None:
        self.greeting = Greeting(name, nonce=secrets.token_bytes(), badge=key.badge)
        self._key = key
        self._start_worker = start_worker
        self._last_numbers: dict[bytes, int] = {}
        # The one that was used longest ago comes first.
        self._jobs: dict[bytes, _Job] = {}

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
        job = self._job_for(order)
        seat = Seat(order.roster.index(self.greeting), len(order.roster))
        match order.request:
            case Release(steps, flags):
                slots = fixed_point.packed(Crop(job.forms, flags).applied(job.reply), steps)
            case Farewell():
                del self._jobs[order.repair]
                slots = NOTHING
            case request:
                job.reply = job.worker.answer(request, seat)
                slots = fixed_point.outline_of(job.reply, flags_of(job.reply, job.forms))
        forms = job.forms
        checked = Checks(order.secret, forms).appended(slots, seat.position)
        return Answer(self._key.encrypt(checked), forms)

    def _job_for(self, order: Order) -> _Job:
        if order.number == 1:
            job = _Job(self._start_worker())
        elif order.repair in self._jobs:
            job = self._jobs.pop(order.repair)
        else:
            raise RuntimeError(f"It takes part in at most {_MOST_REPAIRS} repairs at a time.")
        self._jobs[order.repair] = job
        if len(self._jobs) > _MOST_REPAIRS:
            del self._jobs[next(iter(self._jobs))]
        return job

    def _refusal(self, cause: str) -> Failure:
        return Failure(self.greeting.name, cause.encode())
