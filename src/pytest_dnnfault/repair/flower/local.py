"""Runs the two apps in this process. This is the only file that touches Flower's internals."""

import secrets
import threading
from collections.abc import Iterable, Mapping
from functools import cache, partial
from typing import Any

from flwr.app import Context, Message, RecordDict
from flwr.serverapp import Grid
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity

from ..copying import new_learner
from ..encryption import Key, NoKey
from ..federation import Client, Federation
from ..participant import Participant
from . import client, server
from .conductor import Conductor

_RUN = _SERVER = 1


class LocalGrid(Grid):
    """Hands each message to the ClientApp in turn. `timeout` counts for each client, since they share the cores."""

    def __init__(self, contexts: Mapping[int, Context]) -> None:
        self._contexts, self._run = contexts, Run.create_empty(_RUN)
        self._replies: dict[str, Message] = {}

    def set_run(self, run: Run) -> None:
        self._run = run

    @property
    def run(self) -> Run:
        return self._run

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def get_node_ids(self) -> Iterable[int]:
        return list(self._contexts)

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        replies = {secrets.token_hex(): reply for reply in self.send_and_receive(messages)}
        self._replies |= replies
        return list(replies)

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        return [self._replies.pop(each) for each in message_ids if each in self._replies]

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        replies: list[Message] = []
        for number, message in enumerate(messages):
            context = self._contexts[message.metadata.dst_node_id]
            if context.node_id in client.LOCAL_CONDUCTORS:
                replies.append(client.app(message, context))
                continue
            # A thread that hangs cannot be stopped. As a daemon it does not keep the process alive.
            worker = threading.Thread(
                target=lambda m=message, c=context: replies.append(client.app(m, c)), daemon=True
            )
            worker.start()
            worker.join(timeout)
            if len(replies) == number:
                break
        return list(replies)


def run_locally(
    federation: Federation,
    clients: Mapping[str, Client],
    key: Key | NoKey,
    conductor: Conductor,
    timeout: float,
) -> None:
    learner = new_learner(federation.model, federation.test.take([0]))
    first = secrets.randbits(48) + 2
    configs: dict[int, dict[str, Any]] = {first: {"conductor": "local"}}
    conductor.expected = len(clients)
    identity = {name: getattr(TaskIdentity, name) for name in ("_run_id", "_node_id", "_task_id")}
    try:
        client.LOCAL_CONDUCTORS[first] = conductor
        for node, (name, data) in enumerate(clients.items(), first + 1):
            configs[node] = {"name": name}
            participant = partial(Participant, name, federation.model, data, federation.training, learner)
            client.LOCAL_HOLDERS[node] = client.Holder(key, cache(participant))
        TaskIdentity.run_id, TaskIdentity.node_id, TaskIdentity.task_id = _RUN, _SERVER, 1
        run_config: dict[str, Any] = {"conductor": "local", "clients": len(clients), "timeout": timeout}
        contexts = {
            node: Context(_RUN, node, config, RecordDict(), run_config) for node, config in configs.items()
        }
        server.app(LocalGrid(contexts), Context(_RUN, _SERVER, {}, RecordDict(), run_config))
    finally:
        for name, value in identity.items():
            setattr(TaskIdentity, name, value)
        for node in configs:
            client.LOCAL_HOLDERS.pop(node, None)
            client.LOCAL_CONDUCTORS.pop(node, None)
