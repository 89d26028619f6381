"""A client's process in a deployment."""

import logging
import ssl
import time
from typing import Any, NoReturn

from flwr.common.config import parse_config_args

from ..transport.messages import Parcel
from ..transport.node import ClientNode
from .connection import connected
from .messages import Hello

_RECONNECT_SECONDS = 3

log = logging.getLogger(__name__)


def read_config(text: str) -> dict[str, Any]:
    """Values in the form of Flower's --node-config, such as "number=0 bank='north'"."""
    return parse_config_args([text])


def take_part(node: ClientNode, address: str, tls: ssl.SSLContext) -> NoReturn:
    """Answer the server at host:port, and outlast its restarts, until the process is told to stop."""
    while True:
        try:
            _answer(node, address, tls)
        except Exception as error:
            log.warning("No connection to %s: %r. Trying again.", address, error)
            time.sleep(_RECONNECT_SECONDS)


def _answer(node: ClientNode, address: str, tls: ssl.SSLContext) -> None:
    with connected(address, tls) as connection:
        log.info("Connected to %s.", address)
        while True:
            message = connection.receive()
            if isinstance(message, Hello):
                connection.reply(node.greeting)
            elif isinstance(message, Parcel):
                connection.reply(node.answer(message))
