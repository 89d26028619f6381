"""A node's connection to the server. It takes messages and returns replies, and nothing else."""

import math
import ssl
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from os import PathLike
from typing import Any

import httpx
from flwr.app import Message
from flwr.app.message import remove_content_from_message
from flwr.common.constant import HEARTBEAT_DEFAULT_INTERVAL
from flwr.common.serde import message_to_proto
from flwr.proto import fleet_pb2 as fleet
from flwr.proto.heartbeat_pb2 import SendNodeHeartbeatRequest
from flwr.proto.node_pb2 import Node
from flwr.supercore.heartbeat import HeartbeatSender
from flwr.supercore.inflatable import inflatable_protobuf_utils as calls
from flwr.supercore.inflatable.inflatable_object import (
    get_all_nested_objects,
    get_object_tree,
    no_object_id_recompute,
)
from flwr.supercore.inflatable.inflatable_utils import pull_and_inflate_object_from_tree, push_objects
from flwr.supercore.interceptors.http.runtime_version import RuntimeVersionHttpInterceptor
from flwr.supercore.primitives.asymmetric import generate_key_pairs, public_key_to_bytes
from flwr.supercore.retry import RetryInvoker, exponential
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor

from .messages import from_content, pause, to_content

# Enough to get over a dropped connection, in a few seconds.
_TRIES = 4


class Connection:
    """Each message that is received gets one reply, before the next is received."""

    def __init__(self, client: FleetHttpClient, node: Node) -> None:
        self._client = client
        self._node = node
        self._latest: Message | None = None

    def receive(self, timeout: float = math.inf) -> Any:
        """The server's next payload."""
        started = time.monotonic()
        request = fleet.PullMessagesRequest(node=self._node)
        while not (response := self._client.PullMessages(request)).messages_list:
            if time.monotonic() - started > timeout:
                raise TimeoutError(f"it has been silent for {timeout:g} s")
            pause(started)
        run = response.messages_list[0].metadata.run_id
        tree = response.message_object_trees[0]
        self._latest = pull_and_inflate_object_from_tree(
            tree,
            calls.make_pull_object_fn_protobuf(self._client.PullObject, self._node, run),
            calls.make_confirm_message_received_fn_protobuf(
                self._client.ConfirmMessageReceived, self._node, run
            ),
            return_type=Message,
        )
        name_after_content(self._latest, tree.object_id)
        return from_content(self._latest.content)

    def reply(self, payload: object) -> None:
        """Answer the latest message."""
        assert self._latest is not None
        reply = Message(to_content(payload), reply_to=self._latest)
        name_after_content(reply, reply.object_id)
        with no_object_id_recompute():
            request = fleet.PushMessagesRequest(
                node=self._node,
                messages_list=[message_to_proto(remove_content_from_message(reply))],
                message_object_trees=[get_object_tree(reply)],
            )
            response = self._client.PushMessages(request)
            push = calls.make_push_object_fn_protobuf(
                self._client.PushObject, self._node, reply.metadata.run_id, response.session_id
            )
            push_objects(
                get_all_nested_objects(reply), push, object_ids_to_push=set(response.objects_to_push)
            )


def name_after_content(message: Message, object_id: str) -> None:
    """Flower finds a message's content by the message's id, but has no public way to set it."""
    vars(message.metadata)["_message_id"] = object_id


def trusting(root_certificates: str | PathLike[str] | None) -> ssl.SSLContext:
    """TLS that trusts these certificates, or else the system's."""
    try:
        return ssl.create_default_context(cafile=root_certificates)
    except OSError as error:
        raise ValueError(f"No certificates can be read from {root_certificates}: {error}") from error


@contextmanager
def connected(address: str, tls: ssl.SSLContext) -> Iterator[Connection]:
    """Be a new node of the server at host:port for a while."""
    private_key, public_key = generate_key_pairs()
    client = FleetHttpClient(
        f"https://{address}",
        verify=tls,
        interceptors=[
            RuntimeVersionHttpInterceptor(component_name="SuperNode"),
            NodeAuthHttpInterceptor(private_key, public_key),
        ],
        retry_invoker=RetryInvoker(exponential, httpx.TransportError, max_tries=_TRIES, max_time=None),
    )
    with client, ExitStack() as undo:
        node = _join(client, public_key_to_bytes(public_key))
        undo.callback(_leave, client, node)
        heartbeats = HeartbeatSender(lambda: _beat(client, node))
        heartbeats.start()
        undo.callback(heartbeats.stop)
        yield Connection(client, node)


def _join(client: FleetHttpClient, public_key: bytes) -> Node:
    client.RegisterNode(fleet.RegisterNodeFleetRequest(public_key=public_key))
    request = fleet.ActivateNodeRequest(public_key=public_key, heartbeat_interval=HEARTBEAT_DEFAULT_INTERVAL)
    return Node(node_id=client.ActivateNode(request).node_id)


def _beat(client: FleetHttpClient, node: Node) -> bool:
    request = SendNodeHeartbeatRequest(node=node, heartbeat_interval=HEARTBEAT_DEFAULT_INTERVAL)
    try:
        return client.SendNodeHeartbeat(request).success
    except httpx.HTTPError:
        return False


def _leave(client: FleetHttpClient, node: Node) -> None:
    """Sign off, so that the next repair does not wait for this node."""
    with suppress(httpx.HTTPError):
        client.UnregisterNode(fleet.UnregisterNodeFleetRequest(node_id=node.node_id))
