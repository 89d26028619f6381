"""All clients of a repair, as one thing that can be asked."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from ..errors import require_extra
from .copying import new_learner
from .federation import Deployment, Federation
from .participant import Participant
from .replies import from_arrays
from .requests import Reply, Request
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

    def ask(self, request: Request[Reply]) -> Reply:
        """The sum of their replies."""
        reply: Reply = from_arrays(request.reply_type, self._session.exchange(request))
        return reply

    def take_cost(self) -> Cost:
        """Of all that happened since the last call."""
        now = time.perf_counter()
        cost = Cost(now - self._counted_until, self._session.bytes_sent - self._counted_bytes)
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
        learner = new_learner(federation.model, federation.test)
        nodes = [
            ClientNode(
                name, key, partial(Participant, federation.model, client, federation.training, learner)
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
