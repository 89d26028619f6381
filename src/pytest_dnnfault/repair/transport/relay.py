"""The server's whole part in a round: it adds up answers that it cannot read."""

from collections.abc import Mapping

from .encryption import add_up
from .messages import Answer, Failure, Parcel, Total


def total_of(parcel: Parcel, outcomes: Mapping[str, Answer | Failure]) -> Total | Failure:
    """Dropping a client would drop whole classes, so the first failure takes the place of the sum."""
    answers: dict[str, Answer] = {}
    for client, outcome in sorted(outcomes.items()):
        if isinstance(outcome, Failure):
            return Failure(client, outcome.cause, outcome.sealed)
        answers[client] = outcome
    all_forms = [answer.forms for answer in answers.values()]
    usual = max(all_forms, key=all_forms.count)
    for client, answer in answers.items():
        if answer.forms != usual:
            return Failure(client, b"its answer has another shape than the others'")
    vectors = [answer.values for answer in answers.values()]
    return Total(add_up(parcel.parameters, vectors), usual, bytes_received=sum(map(len, vectors)))
