"""All clients of a repair, as one thing that can be asked."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import numpy as np

from ..columns import Array
from ..errors import require_extra
from .copying import Replica, weight_digests
from .federation import Federation
from .participant import Participant
from .parties import Deployment
from .replies import from_arrays
from .requests import CompareWeights, Errand, Reply, Request
from .result import Cost
from .transport.encryption import Key, NoKey, new_secret
from .transport.local import LocalLink
from .transport.node import ClientNode
from .transport.session import Session


class Clients:
    """Nothing above this class knows whether they run in this process or elsewhere."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self.names = session.names
        self._counted_until = time.perf_counter()
        self._counted_bytes = 0
        # The weights that all clients have. None stands for one that some lack.
        self._held: Sequence[Array | None] = []

    def ask(self, request: Request[Reply], weights: list[Array]) -> Reply:
        """The sum of their replies about these weights, of which only those travel that some client lacks."""
        if not self._held:
            comparison = CompareWeights([list(each.shape) for each in weights], weight_digests(weights))
            lacking = self._exchange(comparison, {}).weights
            self._held = [None if lacks else each for each, lacks in zip(weights, lacking, strict=True)]
        changed = {
            str(position): new
            for position, (new, old) in enumerate(zip(weights, self._held, strict=True))
            if new is not old and (old is None or not np.array_equal(new, old))
        }
        self._held = weights
        return self._exchange(request, changed)

    def _exchange(self, request: Request[Reply], weights: dict[str, Array]) -> Reply:
        reply: Reply = from_arrays(request.reply_type, self._session.exchange(Errand(request, weights)))
        return reply

    def take_cost(self, exchanges: int) -> Cost:
        """Of all that happened since the last call, with so many exchanges of updates."""
        now = time.perf_counter()
        cost = Cost(now - self._counted_until, self._session.bytes_sent - self._counted_bytes, exchanges)
        self._counted_until = now
        self._counted_bytes = self._session.bytes_sent
        return cost


@contextmanager
def reaching(federation: Federation, encrypt: bool, timeout: float) -> Iterator[Clients]:
    """The federation's clients, for the time of one repair."""
    given = federation.clients
    if isinstance(given, Deployment):
        require_extra("flwr", "federated")
        from .flower.link import linked

        key = _shared_key(given) if encrypt else NoKey()
        with linked(given, key.badge, timeout) as link:
            session = Session(link, key, given.clients)
            yield Clients(session)
            session.close()
    else:
        key = Key(new_secret()) if encrypt else NoKey()
        replica = Replica.of(federation.model, federation.test)
        nodes = [
            ClientNode(
                name, key, partial(Participant, federation.model, client, federation.training, replica)
            )
            for name, client in given.items()
        ]
        yield Clients(Session(LocalLink(nodes, timeout), key, len(nodes)))


def _shared_key(deployment: Deployment) -> Key:
    if deployment.key is None:
        raise ValueError(
            "Encryption needs the clients' key: Deployment(..., key=path). Make one with create_key."
        )
    return Key.read(deployment.key)
