"""Checks a repair's options, runs it, and judges the result on the test set."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from ..analysis.classes import ClassChoice, Classes
from ..backends.learning import TRAINED
from ..errors import check_choice, check_keywords
from ..events import Used, announce
from ..progress import progress
from .clients import reaching
from .copying import KnownAnswer, Replica, own_scores
from .diagnosis import GAMMA, THETA
from .federation import Federation
from .observation import labels_of
from .options import CONTROL, METHODS, RepairOptions
from .result import Evaluation, Repair
from .rounds import Course, Rounds


def run_repair(
    federation: Federation,
    *,
    rounds: int = 10,
    exchanges: int | None = None,
    method: str = "balanced",
    classes: ClassChoice = None,
    target_accuracy: float | None = None,
    encrypt: bool = True,
    seed: int = 0,
    control: bool = True,
    by_client: bool = False,
    gamma: float = GAMMA,
    theta: float = THETA,
    timeout: float = 600,
    **misspelt: Any,
) -> Repair:
    """Repair a copy of the federation's model on its clients' data.

    Args:
        federation: The model, its clients and a test set.
        rounds: How often each client trains on a choice of its samples.
        exchanges: How often the clients' weights are averaged in a round, also in the control. By default once,
            but after about every six steps in the "balanced" method.
        method: "balanced", or the paper's "annmd".
        classes: Names or numbers of classes that get extra attention.
        target_accuracy: The repair stops once validation accuracy reaches it.
        encrypt: Whether the clients' answers are hidden from the server.
        seed: For the choice of samples and for training.
        control: Whether to run plain FedAvg beside the repair, for as many rounds.
        by_client: Have each client reveal its own validation accuracy and size, for `history`.
        gamma: A class overfits when its training accuracy leads its validation accuracy by this much.
        theta: A class underfits when both are at most this.
        timeout: A client that has not answered after so many seconds fails the repair.
        **misspelt: Refused, with the nearest valid name.

    Raises:
        RepairError: A client or the server failed.
    """
    check_keywords("option", misspelt, run_repair)
    if not isinstance(federation, Federation):
        raise TypeError(
            f"A repair needs a Federation(model, clients, test), not {type(federation).__name__}."
        )
    check_choice("method", method, METHODS)
    if not timeout > 0:
        raise ValueError(f"timeout must be above 0 seconds, not {timeout!r}.")
    test = federation.test
    replica = Replica.of(federation.model, test)
    learner = replica.learner
    if TRAINED not in learner.roles():
        raise ValueError("All of the model's weights are frozen, so a repair has nothing to train.")
    scores_before = own_scores(federation.model, test, learner.last_step)
    names = Classes(scores_before.shape[1], federation.class_names)
    options = RepairOptions(
        rounds=rounds,
        exchanges=exchanges,
        focus=[] if classes is None else names.numbers(classes),
        target_accuracy=target_accuracy,
        by_client=by_client,
        gamma=gamma,
        theta=theta,
        seed=seed,
    )
    known_answer = KnownAnswer.of(learner, like=test.take([0, 0]))

    compared = None
    with (
        reaching(federation, encrypt, timeout) as clients,
        progress("Repair", 2 * rounds if control else rounds, "rounds") as advance,
    ):
        loop = Rounds(clients, replica, known_answer, federation.training, names, options)
        repaired = loop.course(METHODS[method], rounds, target_accuracy, advance)
        costs = {"repair": clients.take_cost(repaired.exchanges)}
        if control:
            compared = loop.course(CONTROL, len(repaired.history) - 1, None, advance)
            costs["control"] = clients.take_cost(compared.exchanges)

    def evaluated(course: Course) -> Evaluation:
        learner.load(course.chosen.weights)
        return Evaluation(
            own_scores(learner.model, test, learner.last_step).argmax(1), labels_of(test), names
        )

    control_result = evaluated(compared) if compared else None
    # This comes last, since the learner's model is the one that is returned.
    after = evaluated(repaired)
    repair = Repair(
        model=learner.model,
        method=method,
        diagnosis=loop.diagnosis,
        history=_history(repaired, clients.names),
        before=Evaluation(scores_before.argmax(1), labels_of(test), names),
        after=after,
        control=control_result,
        control_history=_history(compared, clients.names) if compared else None,
        costs=costs,
        clients=len(clients.names),
    )
    announce(Used(repair))
    return repair


def _history(course: Course, names: Sequence[str]) -> pd.DataFrame:
    table = pd.DataFrame({"server": [validation.accuracy for validation in course.history]})
    tallies = [validation.by_client for validation in course.history if validation.by_client is not None]
    if tallies:
        table[list(names)] = [right / total for right, total in tallies]
    return table.rename_axis("round")
