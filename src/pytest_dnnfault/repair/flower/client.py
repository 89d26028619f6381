"""The ClientApp. A node is a client with data, or the door through which the key holder takes part."""

import json
import pkgutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from ..encryption import Key, NoKey, WrongKeyError
from ..messages import Order, flattened, shapes_of
from .mailbox import Mailbox
from .parcels import Parcel, from_content, to_content

if TYPE_CHECKING:
    from ..participant import Participant

app = ClientApp()


@dataclass(frozen=True)
class Holder:
    """A client's private things. With a key, it refuses to answer in the clear."""

    key: Key | NoKey
    participant: Callable[[], "Participant"]


# Nodes that run in this process have their things here, by node id. Others find them through node_config.
LOCAL_HOLDERS: dict[int, Holder] = {}
LOCAL_CONDUCTORS: dict[int, Callable[[Parcel], Parcel]] = {}


@app.query("greet")
def greet(message: Message, context: Context) -> Message:
    config = context.node_config
    greeting = {"conductor": config["conductor"]} if "conductor" in config else {"name": _name(context)}
    return _reply(message, {name: str(value).encode() for name, value in greeting.items()})


@app.query("conduct")
def conduct(message: Message, context: Context) -> Message:
    report = from_content(message.content)
    if context.node_id in LOCAL_CONDUCTORS:
        return _reply(message, LOCAL_CONDUCTORS[context.node_id](report))
    mailbox = Mailbox(Path(str(context.node_config["mailbox"])))
    return _reply(message, mailbox.ask(report, float(context.run_config["timeout"])))


@app.train()
def work(message: Message, context: Context) -> Message:
    parcel = from_content(message.content)
    holder = LOCAL_HOLDERS.get(context.node_id) or _configured_holder(context)
    key = holder.key
    if bool(parcel["public"]) != bool(key.public):
        problem = "it has a key, and does not answer unencrypted" if key.public else "it has no key"
        return _reply(message, {"failure": problem.encode()})
    try:
        order = Order.from_bytes(key.unseal(parcel["order"]))
        # The key holder knows what this check value must add up to.
        sums = {"check": np.ones(1), **holder.participant().answer(order)}
        encrypted = key.encrypt(flattened(sums), len(order.fields["roster"]))
        return _reply(message, {"sums": encrypted, "shapes": json.dumps(shapes_of(sums)).encode()})
    except WrongKeyError as error:
        return _reply(message, {"failure": str(error).encode()})
    except (Exception, SystemExit) as error:
        # An error can quote the data, so the server must not read it.
        return _reply(message, {"sealed_failure": key.seal(f"{type(error).__name__}: {error}".encode())})


def _name(context: Context) -> str:
    return str(context.node_config.get("name", f"node {context.node_id}"))


def _configured_holder(context: Context) -> Holder:
    config = context.node_config

    def participant() -> "Participant":
        from ...frameworks import open_model
        from ..federation import Client
        from ..participant import Participant

        if "loader" not in config:
            raise ValueError('Its --node-config lacks loader="module:function".')
        sys.path.append(str(Path.cwd()))
        model, data, *training = pkgutil.resolve_name(str(config["loader"]))(dict(config))
        client = data if isinstance(data, Client) else Client(data)
        return Participant(_name(context), open_model(model), client, training[0] if training else None)

    return Holder(Key.read(str(config["key"])) if "key" in config else NoKey(), participant)


def _reply(message: Message, parcel: Parcel) -> Message:
    return Message(to_content(parcel), reply_to=message)
