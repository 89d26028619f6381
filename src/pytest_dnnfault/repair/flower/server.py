"""The server. It finds the clients for each test process, and relays between them."""

import logging
import math
import secrets
import threading
import time
from pathlib import Path

import uvicorn

from ..transport.encryption import write_private
from ..transport.messages import Answer, Failure, Greeting, Parcel, Total
from ..transport.relay import total_of
from .messages import Hello, Opening, Refusal, Roster
from .superlink import SuperLink

# A node has nothing else to do when it is greeted, or told of a refusal.
_PROMPT_SECONDS = 60
_SHORTEST_TOKEN = 32
# How often it looks for nodes that have joined or left.
_WATCH_SECONDS = 0.1

log = logging.getLogger(__name__)


def serve(host: str, port: int, certificate: Path, private_key: Path, token: Path) -> None:
    """Serve over TLS until the process is told to stop. The token file is made if it is missing."""
    superlink = SuperLink()
    server = Server(superlink, _token_in(token))
    config = uvicorn.Config(
        superlink.app, host, port, ssl_certfile=certificate, ssl_keyfile=private_key, log_level="warning"
    )
    web = uvicorn.Server(config)

    def watch() -> None:
        try:
            server.watch()
        finally:
            web.should_exit = True

    threading.Thread(target=watch, daemon=True).start()
    log.info("Serving on %s:%d. Repairs need the token in %s.", host, port, token)
    web.run()


def _token_in(path: Path) -> bytes:
    if not path.exists():
        write_private(path, secrets.token_hex().encode())
    token = path.read_bytes().strip()
    if len(token) < _SHORTEST_TOKEN:
        raise ValueError(f"The token in {path} is short enough to guess. Delete the file to get a new one.")
    return token


class Server:
    """Each new node gets a thread, which for a test process lasts as long as its repair."""

    def __init__(self, superlink: SuperLink, token: bytes) -> None:
        self._superlink = superlink
        self._token = token
        self._greetings: dict[int, Greeting] = {}

    def watch(self) -> None:
        """Welcome the nodes that join and forget those that leave, for as long as the run lasts."""
        known: set[int] = set()
        while self._superlink.keep_alive():
            online = self._superlink.online()
            for node in online - known:
                threading.Thread(target=self._welcome, args=[node], daemon=True).start()
            for node in known - online:
                self._greetings.pop(node, None)
            known = online
            time.sleep(_WATCH_SECONDS)
        log.error("Flower has ended the run, since this process stood still for a minute.")

    def _welcome(self, node: int) -> None:
        reply = self._ask(node, Hello(), _PROMPT_SECONDS)
        if isinstance(reply, Greeting):
            log.info("Client %r has joined.", reply.name)
            self._greetings[node] = reply
        elif isinstance(reply, Opening):
            try:
                self._relay(node, reply)
            except Exception as error:
                log.warning("A repair was refused: %r", error)
                self._ask(node, Refusal(str(error)), _PROMPT_SECONDS)

    def _relay(self, tester: int, opening: Opening) -> None:
        """Go on until the test process leaves."""
        if not secrets.compare_digest(opening.token, self._token):
            raise PermissionError("the token is not the server's")
        clients = self._gather(opening)
        report: Roster | Total | Failure = Roster(list(clients.values()))
        while isinstance(parcel := self._ask(tester, report, math.inf), Parcel):
            report = self._deliver(parcel, clients, opening.timeout)

    def _gather(self, opening: Opening) -> dict[int, Greeting]:
        """The clients by node, once there are enough or the time is up."""
        deadline = time.monotonic() + opening.timeout
        while len(present := self._present()) < opening.clients and time.monotonic() < deadline:
            time.sleep(_WATCH_SECONDS)
        members = {node: greeting for node, greeting in present.items() if greeting.badge == opening.badge}
        # Strangers are ignored, unless one may be a client with the wrong key, which the repair should name.
        if len(members) >= opening.clients:
            return members
        return present

    def _present(self) -> dict[int, Greeting]:
        greetings = self._greetings.copy()
        return {node: greetings[node] for node in self._superlink.online() & greetings.keys()}

    def _deliver(self, parcel: Parcel, clients: dict[int, Greeting], timeout: float) -> Total | Failure:
        replies = self._superlink.ask(clients, parcel, timeout)
        outcomes: dict[str, Answer | Failure] = {}
        for node, greeting in clients.items():
            if node not in replies:
                outcome = Failure.of_silence(greeting.name, timeout)
            elif isinstance(replies[node], Answer | Failure):
                outcome = replies[node]
            else:
                outcome = Failure(greeting.name, b"its node left, or sent something unreadable")
            outcomes[greeting.name] = outcome
        return total_of(parcel, outcomes)

    def _ask(self, node: int, payload: object, timeout: float) -> object:
        return self._superlink.ask([node], payload, timeout).get(node)
