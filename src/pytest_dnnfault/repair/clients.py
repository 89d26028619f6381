"""All clients of a repair, as one thing that can be asked."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass

from ..backends.bounds import Place
from ..columns import Array, Mask
from ..errors import require_extra
from ..subject.subject import Subject
from .copying import KnownAnswer, Replica, weight_digests
from .parties import Deployment
from .replies import from_arrays
from .requests import CompareWeights, Errand, FindRanges, Reply, Request
from .transport.cropping import Patch
from .transport.encryption import Key, NoKey, new_secret
from .transport.local import LocalLink
from .transport.node import ClientNode, Worker
from .transport.session import Session
from .transport.wire import travels

# In seconds.
TIMEOUT = 600


@travels
@dataclass(frozen=True)
class Cost:
    """`bytes_sent` counts what clients sent and received, and `exchanges` how often their updates were averaged."""

    seconds: float
    bytes_sent: int
    exchanges: int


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
            str(position): patch
            for position, (new, old) in enumerate(zip(weights, self._held, strict=True))
            if (patch := Patch.between(old, new))
        }
        self._held = weights
        return self._exchange(request, changed)

    def _exchange(self, request: Request[Reply], weights: dict[str, Patch]) -> Reply:
        reply: Reply = from_arrays(request.reply_type, self._session.exchange(Errand(request, weights)))
        return reply

    def take_cost(self, exchanges: int) -> Cost:
        """Of all that happened since the last call, with so many exchanges of updates."""
        now = time.perf_counter()
        cost = Cost(now - self._counted_until, self._session.bytes_sent - self._counted_bytes, exchanges)
        self._counted_until = now
        self._counted_bytes = self._session.bytes_sent
        return cost


def in_process(
    workers: Mapping[str, Callable[[], Worker]], encrypt: bool, timeout: float
) -> AbstractContextManager[Clients]:
    """Clients by name, each with what starts its worker, for the time of one repair."""
    key = Key(new_secret()) if encrypt else NoKey()
    nodes = [ClientNode(name, key, start) for name, start in workers.items()]
    return nullcontext(Clients(Session(LocalLink(nodes, timeout), key, len(nodes))))


@contextmanager
def deployed(deployment: Deployment, encrypt: bool, timeout: float) -> Iterator[Clients]:
    """A deployment's clients, for the time of one repair."""
    require_extra("flwr", "federated")
    from .flower.link import linked

    key = _shared_key(deployment) if encrypt else NoKey()
    with linked(deployment, key.badge, timeout) as link:
        session = Session(link, key, deployment.clients)
        yield Clients(session)
        session.close()


def levels_of_deployment(deployment: Deployment, subject: Subject, places: Sequence[Place]) -> Mask:
    """The union of `ranges.levels_passed` on its clients, which are given the subject's weights."""
    replica = Replica.of(subject.model, subject.samples)
    sites = subject.sites
    positions = {site.name: position for position, site in enumerate(sites)}
    request = FindRanges(
        KnownAnswer.of(replica.learner, like=subject.samples.take([0, 0])),
        plain=subject.examiner.definition.plain,
        kinds=[site.kind for site in sites],
        places=[(positions[place.site], place.before) for place in places],
    )
    with deployed(deployment, encrypt=deployment.key is not None, timeout=TIMEOUT) as clients:
        return clients.ask(request, replica.weights).passed


def _shared_key(deployment: Deployment) -> Key:
    if deployment.key is None:
        raise ValueError(
            "Encryption needs the clients' key: Deployment(..., key=path). Make one with create_key."
        )
    return Key.read(deployment.key)
