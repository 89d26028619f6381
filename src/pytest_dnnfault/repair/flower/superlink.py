"""A SuperLink with Flower's Fleet API alone.

It has no Control API and no Runtime API, so nobody can start a run or hand in an app. Its one run is made here.
"""

import time
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from fastapi import Depends, FastAPI, HTTPException, Request, status
from flwr.app import Message, RecordDict
from flwr.app.message import remove_content_from_message
from flwr.common.constant import NOOP_FLWR_AID, SUPERLINK_NODE_ID
from flwr.proto.fleet_pb2 import PushMessagesRequest
from flwr.supercore.constant import FLWR_IN_MEMORY_DB_NAME, NOOP_FEDERATION_ID, TaskType
from flwr.supercore.error import http_error_translator
from flwr.supercore.inflatable.inflatable_object import (
    get_all_nested_objects,
    get_object_tree,
    iterate_object_tree,
    no_object_id_recompute,
)
from flwr.supercore.inflatable.inflatable_utils import inflate_object_from_contents
from flwr.supercore.protobuf.translation import ProtobufTranslationMiddleware
from flwr.supercore.task_identity import TaskIdentity
from flwr.superlink.config_loader import get_objectstore_linkstate_factories
from flwr.superlink.federation import NoOpFederationManager
from flwr.superlink.routers.fleet.node_auth import NodeAuthMiddleware
from flwr.superlink.routers.fleet.router import router
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware

from .connection import name_after_content
from .messages import from_content, pause, to_content


class SuperLink:
    """`app` is the web application that nodes connect to. A process can have only one SuperLink."""

    def __init__(self) -> None:
        _, states = get_objectstore_linkstate_factories(FLWR_IN_MEMORY_DB_NAME, NoOpFederationManager())
        self.app = _fleet_app(states)
        self._state = states.state()
        self._objects: Any = self._state.object_store
        self._run = self._state.create_run(
            fab_id=None,
            fab_version=None,
            fab_hash=None,
            override_config={},
            federation_id=NOOP_FEDERATION_ID,
            federation_config=None,
            flwr_aid=NOOP_FLWR_AID,
            primary_task_type=TaskType.SERVER_APP,
        )
        task = self._state.get_run_info(run_ids=[self._run])[0].primary_task_id
        assert task is not None
        self._task = task
        self._state.claim_task(task)
        self._state.activate_task(task)
        TaskIdentity.run_id = self._run
        TaskIdentity.task_id = task
        TaskIdentity.node_id = SUPERLINK_NODE_ID

    def keep_alive(self) -> bool:
        """Flower ends the run unless this is called every minute. False once it has."""
        return self._state.acknowledge_task_heartbeat(self._task)

    def online(self) -> set[int]:
        """The ids of the nodes that are connected."""
        return self._state.get_nodes(self._run)

    def ask(self, nodes: Collection[int], payload: object, timeout: float) -> dict[int, Any]:
        """Send a payload to these nodes, and return the reply of each that did not run out of time.

        It is None for a node that left, or sent something unreadable.
        """
        started = time.monotonic()
        content = to_content(payload)
        questions = {node: self._send(node, content) for node in nodes}
        headers: dict[int, Message] = {}
        replies: dict[int, Any] = {}
        try:
            while len(replies) < len(nodes) and time.monotonic() - started < timeout:
                pause(started)
                # A reply's header comes first, and its content in pieces after it.
                for node in questions.keys() - headers.keys():
                    for header in self._state.get_message_res({questions[node]}, self._run):
                        headers[node] = header
                for node in headers.keys() - replies.keys():
                    with suppress(_IncompleteError):
                        replies[node] = self._read(headers[node])
        finally:
            self._state.delete_messages(set(questions.values()))
            for name in [*questions.values(), *(header.metadata.message_id for header in headers.values())]:
                self._objects.delete(name)
        return replies

    def _send(self, node: int, content: RecordDict) -> str:
        message = Message(content, node, "query")
        name = message.object_id
        name_after_content(message, name)
        # The content is stored first, so that no node finds a message that it cannot fetch yet.
        # Messages share equal pieces, which the lock keeps from being deleted meanwhile.
        with self._objects.lock_store, no_object_id_recompute():
            self._objects.preregister(self._run, get_object_tree(message))
            for object_id, piece in get_all_nested_objects(message).items():
                self._objects.put(object_id, piece.deflate())
        self._state.store_message_ins(remove_content_from_message(message))
        return name

    def _read(self, header: Message) -> Any:
        name = header.metadata.message_id
        try:
            tree = self._objects.get_object_tree(name)
            pieces = {
                each.object_id: self._state.get_object(self._run, each.object_id) or b""
                for each in iterate_object_tree(tree)
            }
            if all(pieces.values()):
                message: Any = inflate_object_from_contents(name, pieces)
                return from_content(message.content)
        except Exception:
            # Flower's notice that a node has left has no content, and a node can send anything.
            return None
        raise _IncompleteError


class _IncompleteError(Exception):
    """Some pieces of a reply are still on their way."""


def _fleet_app(states: Any) -> FastAPI:
    app = FastAPI(
        openapi_url=None,
        middleware=[
            Middleware(BaseHTTPMiddleware, dispatch=http_error_translator),
            Middleware(ProtobufTranslationMiddleware),
            Middleware(NodeAuthMiddleware),
        ],
    )
    app.state.linkstate_factory = states
    app.state.enable_supernode_auth = False
    app.include_router(router, dependencies=[Depends(_only_own_replies)])
    return app


def _only_own_replies(request: Request) -> None:
    """Flower would let a node send in the name of the server, or of another node."""
    pushed = getattr(request.state, "protobuf_request", None)
    if not isinstance(pushed, PushMessagesRequest):
        return
    for message in pushed.messages_list:
        if message.metadata.src_node_id != pushed.node.node_id:
            raise HTTPException(status.HTTP_403_FORBIDDEN, "A node may only send its own replies.")
