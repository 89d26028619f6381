"""Checks a repair's options, runs it, and judges the result on the test set."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import pandas as pd

from ..analysis.classes import ClassChoice, Classes
from ..errors import check_choice, check_integer, check_keywords, check_probability, require_extra
from ..events import Used, announce
from ..frameworks.learning import Array
from ..progress import progress
from .copying import KnownAnswer, load_weights, new_learner
from .diagnosis import GAMMA, THETA
from .federation import Deployment, Federation
from .observation import labels_of, own_scores
from .participant import ANNMD, BALANCED, CONTROL, Participant
from .result import Cost, Evaluation, Repair
from .rounds import Course, Rounds, Settings
from .transport.encryption import Key, NoKey, new_secret
from .transport.local import LocalLink
from .transport.node import Node
from .transport.session import Session


def run_repair(
    federation: Federation,
    *,
    rounds: int = 10,
    method: str = BALANCED,
    classes: ClassChoice = None,
    target_accuracy: float | None = None,
    encrypt: bool = True,
    seed: int = 0,
    control: bool = True,
    gamma: float = GAMMA,
    theta: float = THETA,
    timeout: float = 600,
    **misspelt: Any,
) -> Repair:
    """Repair a copy of the federation's model, and run the control beside it.

    `method` is "balanced" or "annmd". `classes` get extra attention. The repair stops once validation
    accuracy reaches `target_accuracy`. A client that has not answered after `timeout` seconds fails it.
    """
    check_keywords("option", misspelt, run_repair)
    if not isinstance(federation, Federation):
        raise TypeError(
            f"A repair needs a Federation(model, clients, test), not {type(federation).__name__}."
        )
    check_choice("method", method, (BALANCED, ANNMD))
    if not timeout > 0:
        raise ValueError(f"timeout must be above 0 seconds, not {timeout!r}.")
    test = federation.test
    learner = new_learner(federation.model, test)
    before = own_scores(federation.model, test)
    names = Classes(before.shape[1], federation.class_names)
    settings = Settings(
        method=method,
        rounds=check_integer("rounds", rounds, 1),
        focus=[] if classes is None else names.numbers(classes),
        target_accuracy=None
        if target_accuracy is None
        else check_probability("target_accuracy", target_accuracy),
        gamma=check_probability("gamma", gamma),
        theta=check_probability("theta", theta),
        seed=check_integer("seed", seed, 0),
        control=control,
    )
    with (
        _session(federation, encrypt, timeout) as session,
        progress("Repair", settings.rounds * (1 + control), "rounds") as advance,
    ):
        known_answer = KnownAnswer.of(learner, test.take([0, 0]))
        done = Rounds(learner, names, federation.training, settings, session.names, advance, known_answer)
        costs = _conduct(done, session)
    assert done.diagnosis is not None

    def evaluated(weights: Array) -> Evaluation:
        load_weights(learner, weights)
        return Evaluation(own_scores(learner.model, test).argmax(1), labels_of(test), names)

    compared = done.courses.get(CONTROL)
    control_result = evaluated(compared.chosen.weights) if compared else None
    # The learner keeps the weights that it evaluated last, and its model is the one returned.
    after = evaluated(done.courses["repair"].chosen.weights)
    repair = Repair(
        model=learner.model,
        method=method,
        diagnosis=done.diagnosis,
        history=_history(done.courses["repair"], done.roster),
        before=Evaluation(before.argmax(1), labels_of(test), names),
        after=after,
        control=control_result,
        control_history=_history(compared, done.roster) if compared else None,
        costs=costs,
    )
    announce(Used(repair))
    return repair


def _conduct(rounds: Rounds, session: Session) -> dict[str, Cost]:
    costs: dict[str, Cost] = {}
    steps = rounds.run()
    request = next(steps)
    with suppress(StopIteration):
        while True:
            cost = costs.setdefault(rounds.phase, Cost())
            started = time.perf_counter()
            sent = session.bytes_sent
            sums = session.exchange(request)
            cost.seconds += time.perf_counter() - started
            cost.bytes_sent += session.bytes_sent - sent
            request = steps.send(sums)
    return costs


@contextmanager
def _session(federation: Federation, encrypt: bool, timeout: float) -> Iterator[Session]:
    clients = federation.clients
    key = _key(clients) if encrypt else NoKey()
    if isinstance(clients, Deployment):
        require_extra("flwr", "federated")
        from .flower.link import linked

        with linked(clients, key.badge, timeout) as link:
            yield Session(link, key, clients.clients)
        return
    shared = new_learner(federation.model, federation.test)
    nodes = [
        Node(name, key, partial(Participant, federation.model, client, federation.training, shared))
        for name, client in clients.items()
    ]
    yield Session(LocalLink(nodes, timeout), key, len(nodes))


def _key(clients: object) -> Key:
    if not isinstance(clients, Deployment):
        return Key(new_secret())
    if clients.key is None:
        raise ValueError(
            "Encryption needs the clients' key: Deployment(..., key=path). Make one with create_key."
        )
    return Key.read(clients.key)


def _history(course: Course, roster: Sequence[str]) -> pd.DataFrame:
    rows = [[right.sum() / count.sum(), *(right / count)] for right, count in course.history]
    return pd.DataFrame(rows, columns=["server", *roster]).rename_axis("round")
