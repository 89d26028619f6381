"""The key holder: turns the server's reports into sums for the rounds, and their orders into parcels."""

import json
import time
from collections import defaultdict
from collections.abc import Callable, Generator

from ...errors import listing
from ..encryption import Key, NoKey
from ..messages import Order, RepairError, Sums, unflattened
from ..result import Cost
from ..rounds import Rounds
from .parcels import Parcel


class Conductor:
    """`expected` is the number of clients, which the transport sets."""

    def __init__(self, key: Key | NoKey, start: Callable[[list[str]], Rounds]) -> None:
        self._key, self._start = key, start
        self.expected = 0
        self.finished = False
        self.costs: dict[str, Cost] = defaultdict(Cost)
        self._error: Exception | None = None

    def __call__(self, report: Parcel) -> Parcel:
        """The next order, or nothing to end the run."""
        try:
            order = self._begin(report) if "roster" in report else self._steps.send(self._sums(report))
        except Exception as error:
            self.finished, self._error = True, None if isinstance(error, StopIteration) else error
            return {}
        sealed = self._key.seal(order.to_bytes())
        self.costs[self._rounds.phase].bytes_sent += len(sealed) * self.expected
        return {"order": sealed, "public": self._key.public}

    def result(self) -> Rounds:
        if self._error is not None:
            raise self._error
        if not self.finished:
            raise RepairError("The Flower run ended before the repair did.")
        return self._rounds

    def _begin(self, report: Parcel) -> Order:
        # Sorted by length first, so that "client 2" comes before "client 10".
        roster = sorted(json.loads(report["roster"]), key=lambda name: (len(name), name))
        if len(roster) != self.expected or len({*roster, "server"}) <= len(roster):
            raise RepairError(
                f"Expected {self.expected} clients with different names, but {len(roster)} joined: {listing(roster)}."
            )
        self._rounds, self._clock = self._start(roster), time.perf_counter()
        self._steps: Generator[Order, Sums, None] = self._rounds.run()
        return next(self._steps)

    def _sums(self, report: Parcel) -> Sums:
        if "client" in report:
            cause = report["failure"] if "failure" in report else self._key.unseal(report["sealed_failure"])
            raise RepairError(f"Client {report['client'].decode()!r} failed: {cause.decode()}")
        sums = unflattened(self._key.decrypt(report["sums"]), json.loads(report["shapes"]))
        if not abs(sums.pop("check")[0] - self.expected) < 1e-3:
            raise RepairError(
                "The check value is wrong: the sum lacks a client, or was made under another key."
            )
        cost, now = self.costs[self._rounds.phase], time.perf_counter()
        cost.bytes_sent += int(report["size"])
        cost.seconds, self._clock = cost.seconds + now - self._clock, now
        return sums
