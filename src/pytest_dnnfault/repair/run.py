"""Checks a repair's options, runs it, and judges the result on the test set."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any

import pandas as pd

from ..analysis.classes import Classes
from ..backends.learning import TRAINED
from ..digests import digest
from ..errors import check_keywords, listing
from ..events import Used, announce
from ..progress import progress
from ..remedies import hardening
from ..subject.subject import Subject
from .clients import TIMEOUT, Clients, deployed, in_process
from .copying import KnownAnswer, Replica, own_scores
from .diagnosis import GAMMA, THETA, Diagnosis
from .federation import Federation
from .focus import Aim, check_diagnosis, focus_of
from .leaks import LeakCheck
from .observation import labels_of
from .options import METHODS, RepairOptions
from .outcome import Course, Outcome
from .participant import Participant
from .parties import Deployment
from .result import Evaluation, Repair
from .risks import Risks, Side
from .rounds import Rounds
from .sharing import SharedRepairs
from .transport.messages import RepairError


def run_repair(
    federation: Federation,
    *,
    rounds: int = 10,
    exchanges: int | None = None,
    method: str = "balanced",
    classes: Aim = None,
    diagnosis: Diagnosis | None = None,
    harden: bool = False,
    target_accuracy: float | None = None,
    encrypt: bool = True,
    seed: int = 0,
    control: bool = True,
    by_client: bool = False,
    gamma: float = GAMMA,
    theta: float = THETA,
    timeout: float = TIMEOUT,
    shared: SharedRepairs | None = None,
    **misspelt: Any,
) -> Repair:
    """Repair a copy of the federation's model on its clients' data.

    Args:
        federation: The model, its clients and a test set.
        rounds: How often each client trains on a choice of its samples.
        exchanges: How often the clients' weights are averaged in a round, also in the control. By default once,
            but after about every six steps in the "balanced" method.
        method: "balanced", or the paper's "annmd".
        classes: Names or numbers of classes that get extra attention. Or a campaign or its network, for its
            three weakest.
        diagnosis: From a capture, in place of the clients' own. Without `classes`, its classes get the attention.
        harden: Also bound the repaired model's activations, to ranges that the clients find.
        target_accuracy: The repair stops once validation accuracy reaches it.
        encrypt: Whether the clients' answers are hidden from the server.
        seed: For the choice of samples and for training.
        control: Whether to run plain FedAvg beside the repair, for as many rounds.
        by_client: Have each client reveal its own validation accuracy and size, for `history`.
        gamma: A class overfits when its training accuracy leads its validation accuracy by this much.
        theta: A class underfits when both are at most this.
        timeout: A client that has not answered after so many seconds fails the repair.
        shared: How the `federated_repair` fixture lets tests share a repair.
        **misspelt: Refused, with the nearest valid name.

    Raises:
        RepairError: A client or the server failed.
    """
    check_keywords("option", misspelt, run_repair)
    if not isinstance(federation, Federation):
        raise TypeError(
            f"A repair needs a Federation(model, clients, test), not {type(federation).__name__}."
        )
    replica = Replica.of(federation.model, federation.test)
    if TRAINED not in replica.learner.roles():
        raise ValueError("All of the model's weights are frozen, so a repair has nothing to train.")
    scores = own_scores(federation.model, federation.test, replica.learner.last_step)
    names = Classes(scores.shape[1], federation.class_names)
    if diagnosis is not None:
        check_diagnosis(diagnosis, names)
    options = RepairOptions(
        method=method,
        rounds=rounds,
        exchanges=exchanges,
        focus=focus_of(classes, diagnosis, names),
        target_accuracy=target_accuracy,
        diagnosis=diagnosis,
        control=control,
        by_client=by_client,
        harden=harden,
        encrypt=encrypt,
        timeout=timeout,
        gamma=gamma,
        theta=theta,
        seed=seed,
    )
    job = _Job(federation, replica, Evaluation(scores.argmax(1), labels_of(federation.test), names), options)
    judged = partial(job.judged, campaign_options=shared.campaign_options if shared else {})
    if shared and (identity := federation.identity()):
        repair = shared.repair(digest(identity, options.digest()), job.run, judged)
    else:
        repair = judged(job.run())
    announce(Used(repair))
    return repair


@dataclass(frozen=True)
class _Job:
    """The model of `replica` becomes the repaired one."""

    federation: Federation
    replica: Replica
    before: Evaluation
    options: RepairOptions

    def run(self) -> Outcome:
        """All that involves the clients' training."""
        options = self.options
        if options.harden:
            # A model that cannot be hardened should not be found out after all the training.
            self._hardened(self._subject(self.federation.model, "before its repair"))
        known_answer = KnownAnswer.of(self.replica.learner, like=self.federation.test.take([0, 0]))
        total = 2 * options.rounds if options.control else options.rounds
        with self._clients() as clients, progress("Repair", total, "rounds") as advance:
            training = self.federation.training
            rounds = Rounds(clients, self.replica, known_answer, training, self.before.classes, options)
            return rounds.outcome(advance)

    def _clients(self) -> AbstractContextManager[Clients]:
        federation = self.federation
        options = self.options
        if isinstance(federation.clients, Deployment):
            return deployed(federation.clients, options.encrypt, options.timeout)
        theirs = self.replica.twin(federation.model, federation.test)
        leaks = LeakCheck(federation.test)
        workers = {
            name: partial(Participant, federation.model, client, federation.training, theirs, leaks)
            for name, client in federation.clients.items()
        }
        return in_process(workers, options.encrypt, options.timeout)

    def judged(self, outcome: Outcome, campaign_options: Mapping[str, Any]) -> Repair:
        """Every figure about the test set is measured on the model itself."""
        learner = self.replica.learner
        control = None
        if outcome.control:
            learner.load(outcome.control.chosen.weights)
            control = self._evaluated(learner.model)
        learner.load(outcome.repair.chosen.weights)
        repaired = self._subject(learner.model, "repaired")
        repair_with = partial(self._repair, outcome, control, campaign_options)
        if not self.options.harden:
            return repair_with(repaired, hardened=False)
        try:
            bounded = self._hardened(repaired)
        except (ValueError, RepairError) as error:
            vars(error)["repair"] = repair_with(repaired, hardened=False)
            error.add_note("The training is not lost: this error's `repair` has the model without bounds.")
            raise
        return repair_with(bounded, hardened=True)

    def _repair(
        self,
        outcome: Outcome,
        control: Evaluation | None,
        campaign_options: Mapping[str, Any],
        repaired: Subject,
        hardened: bool,
    ) -> Repair:
        options = self.options
        classes = self.before.classes
        costs = {"repair": outcome.repair.cost}
        if outcome.control:
            costs["control"] = outcome.control.cost
        after = self._evaluated(repaired.model)
        given = Side(self._subject(self.federation.model, "before its repair"), self.before.predictions)
        diagnosis = outcome.examined.diagnosis(classes, options) if outcome.examined else options.diagnosis
        assert diagnosis is not None
        return Repair(
            model=repaired.model,
            method=options.method,
            hardened=hardened,
            classes=[classes.labels[number] for number in options.focus],
            diagnosis=diagnosis,
            history=_history(outcome.repair, outcome.clients),
            before=self.before,
            after=after,
            control=control,
            control_history=_history(outcome.control, outcome.clients) if outcome.control else None,
            costs=costs,
            clients=len(outcome.clients),
            notes=self._notes(outcome),
            risks=Risks(given, Side(repaired, after.predictions), campaign_options),
        )

    def _hardened(self, subject: Subject) -> Subject:
        try:
            return hardening.harden(subject, self.federation)
        except ValueError as error:
            raise ValueError(
                f"harden=True fails: {error} For its options, repair without it, and call harden(subject, federation)."
            ) from error

    def _notes(self, outcome: Outcome) -> list[str]:
        notes = []
        if METHODS[self.options.method].allows_for_skew and self.replica.learner.head() is None:
            notes.append(
                "The head was not refitted, which costs a short repair much of its gain. That needs a dense layer "
                "with a trainable kernel and bias, without pruning or weight norm."
            )
        if absent := [self.before.classes.labels[number] for number in outcome.absent_classes]:
            notes.append(f"No client has samples of {listing(absent)}, which may have suffered unnoticed.")
        return notes

    def _evaluated(self, model: Any) -> Evaluation:
        scores = own_scores(model, self.federation.test, self.replica.learner.last_step)
        return Evaluation(scores.argmax(1), self.before.labels, self.before.classes)

    def _subject(self, model: Any, state: str) -> Subject:
        name = f"{type(self.federation.model).__name__}, {state}"
        return Subject(model, self.federation.test, class_names=self.federation.class_names, name=name)


def _history(course: Course, names: Sequence[str]) -> pd.DataFrame:
    table = pd.DataFrame({"server": [validation.accuracy for validation in course.history]})
    tallies = [validation.by_client for validation in course.history if validation.by_client is not None]
    if tallies:
        table[list(names)] = [right / total for right, total in tallies]
    return table.rename_axis("round")
