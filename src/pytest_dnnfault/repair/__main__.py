"""Runs the server or a client of a deployed repair."""

import argparse
import logging
import pkgutil
import signal
from functools import partial
from pathlib import Path
from typing import Any

from ..backends.registry import open_model
from ..errors import require_extra
from .participant import Participant
from .parties import Client
from .transport.encryption import Key, NoKey
from .transport.node import ClientNode


def main() -> None:
    """Run the role that the command line names, until the process is told to stop."""
    parser = _parser()
    options = parser.parse_args()
    log = logging.getLogger(__package__)
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    try:
        require_extra("flwr", "federated")
        options.run(options)
    except (ImportError, OSError, ValueError) as error:
        parser.error(str(error))
    except KeyboardInterrupt:
        pass


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"python -m {__package__}", description=__doc__)
    roles = parser.add_subparsers(required=True)

    server = roles.add_parser("server", help="relay between a test process and the clients")
    server.set_defaults(run=_run_server)
    server.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    server.add_argument("--port", type=int, default=8000, help="(default: %(default)s)")
    server.add_argument("--certificate", type=_file, required=True, help="the server's TLS certificate")
    server.add_argument("--private-key", type=_file, required=True, help="that certificate's key")
    server.add_argument(
        "--token", type=Path, required=True, help="the file that allows a repair; it is made if it is missing"
    )

    client = roles.add_parser("client", help="take part in repairs with this machine's data")
    client.set_defaults(run=_run_client)
    client.add_argument("address", help="the server, as host:port")
    client.add_argument("--name", required=True, help="this client's name in errors and results")
    client.add_argument("--loader", required=True, help="module:function that returns the model and the data")
    client.add_argument(
        "--config", default="", help="""values for the loader, such as "number=0 bank='north'" """
    )
    client.add_argument("--root-certificates", type=_file, help="to trust instead of the system's")
    secrecy = client.add_mutually_exclusive_group(required=True)
    secrecy.add_argument("--key", type=_file, help="the file from create_key")
    secrecy.add_argument(
        "--unencrypted", action="store_true", help="let the server read this client's answers"
    )
    return parser


def _file(text: str) -> Path:
    if not Path(text).is_file():
        raise argparse.ArgumentTypeError(f"there is no file at {text}")
    return Path(text)


def _run_server(options: argparse.Namespace) -> None:
    from .flower.server import serve

    serve(options.host, options.port, options.certificate, options.private_key, options.token)


def _run_client(options: argparse.Namespace) -> None:
    from .flower.client import read_config, take_part
    from .flower.connection import trusting

    key = NoKey() if options.unencrypted else Key.read(options.key)
    config = {"name": options.name, **read_config(options.config)}
    node = ClientNode(options.name, key, partial(_load, options.loader, config))
    # Leaving by an exception lets the node sign off.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    take_part(node, options.address, trusting(options.root_certificates))


def _load(loader: str, config: dict[str, Any]) -> Participant:
    """The participant that the user's loader describes."""
    model, data, *training = pkgutil.resolve_name(loader)(dict(config))
    client = data if isinstance(data, Client) else Client(data)
    return Participant(open_model(model), client, *training)


if __name__ == "__main__":
    main()
