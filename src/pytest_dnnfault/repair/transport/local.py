"""The link to clients in this process."""

import threading
from collections.abc import Sequence

from .messages import Answer, Failure, Greeting, Parcel, Total
from .node import ClientNode
from .relay import total_of


class LocalLink:
    """Asks each node in turn. `timeout` counts for each, since they share the cores."""

    def __init__(self, nodes: Sequence[ClientNode], timeout: float) -> None:
        self._nodes = nodes
        self._timeout = timeout

    def greetings(self) -> list[Greeting]:
        """Of all the nodes."""
        return [node.greeting for node in self._nodes]

    def deliver(self, parcel: Parcel) -> Total | Failure:
        """The sum of the nodes' answers, or the first failure."""
        answers: dict[str, Answer] = {}
        for node in self._nodes:
            outcome = self._ask(node, parcel)
            # The nodes share one copy of the model, which a node that hangs may still be using.
            if isinstance(outcome, Failure):
                return outcome
            answers[node.greeting.name] = outcome
        return total_of(parcel, answers)

    def _ask(self, node: ClientNode, parcel: Parcel) -> Answer | Failure:
        outcomes: list[Answer | Failure] = []
        # A thread that hangs cannot be stopped. As a daemon it does not keep the process alive.
        thread = threading.Thread(target=lambda: outcomes.append(node.answer(parcel)), daemon=True)
        thread.start()
        thread.join(min(self._timeout, threading.TIMEOUT_MAX))
        if not outcomes:
            return Failure.of_silence(node.greeting.name, self._timeout)
        return outcomes[0]
