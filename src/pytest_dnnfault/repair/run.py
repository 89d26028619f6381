"""Checks a repair's options, runs it over Flower, and judges the result on the test set."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from ..analysis.classes import ClassChoice, Classes
from ..errors import check_choice, check_integer, check_keywords, check_probability, require_extra
from ..events import Used, announce
from ..frameworks.learning import Array
from ..progress import progress
from .copying import new_learner
from .diagnosis import GAMMA, THETA
from .encryption import Key, NoKey, new_secret
from .federation import Deployment, Federation
from .observation import observe
from .participant import ANNMD, BALANCED, CONTROL, load_weights
from .result import Evaluation, Repair
from .rounds import Course, Rounds, Settings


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
    require_extra("flwr", "federated")
    from .flower.conductor import Conductor
    from .flower.deployed import run_deployed
    from .flower.local import run_locally

    test, clients = federation.test, federation.clients
    learner = new_learner(federation.model, test.take([0]))
    before = observe(learner, test)
    names = Classes(before.classes, federation.class_names)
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
    key = _key(clients) if encrypt else NoKey()
    with progress("Repair", settings.rounds * (1 + control), "rounds") as advance:
        conductor = Conductor(
            key, lambda roster: Rounds(learner, names, federation.training, settings, roster, advance)
        )
        if isinstance(clients, Deployment):
            run_deployed(clients, conductor, timeout)
        else:
            run_locally(federation, clients, key, conductor, timeout)
    done = conductor.result()
    assert done.diagnosis is not None

    def evaluated(weights: Array) -> Evaluation:
        load_weights(learner, weights)
        return Evaluation(observe(learner, test).predictions, before.known_labels, names)

    compared = done.courses.get(CONTROL)
    control_result = evaluated(compared.chosen.weights) if compared else None
    # The learner keeps the weights that it evaluated last, and its model is the one returned.
    after = evaluated(done.courses["repair"].chosen.weights)
    repair = Repair(
        model=learner.model,
        method=method,
        diagnosis=done.diagnosis,
        history=_history(done.courses["repair"], done.roster),
        before=Evaluation(before.predictions, before.known_labels, names),
        after=after,
        control=control_result,
        control_history=_history(compared, done.roster) if compared else None,
        costs=conductor.costs,
    )
    announce(Used(repair))
    return repair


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
