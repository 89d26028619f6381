"""The ServerApp. It relays the key holder's orders and adds up the answers, and can read neither."""

import json
import time
from collections import Counter
from collections.abc import Collection, Mapping

from flwr.app import Context, Message
from flwr.serverapp import Grid, ServerApp

from ..encryption import add_up
from .parcels import Parcel, from_content, to_content

app = ServerApp()


@app.main()
def relay(grid: Grid, context: Context) -> None:
    config = context.run_config
    timeout = float(config["timeout"])
    conductor, clients = _meet(grid, str(config["conductor"]), int(config["clients"]), timeout)
    report = {"roster": json.dumps(list(clients.values())).encode()}
    while "order" in (reply := _ask(grid, [conductor], "query.conduct", report, timeout)[conductor]):
        answers = _ask(grid, clients, "train", reply, timeout)
        report = _summed({name: answers[node] for node, name in clients.items()}, reply["public"])


def _meet(grid: Grid, token: str, expected: int, timeout: float) -> tuple[int, dict[int, str]]:
    """The key holder's node and the clients' names by node, once all are there or the time is up."""
    met: dict[int, Parcel] = {}
    deadline = time.monotonic() + timeout
    while True:
        met |= _ask(grid, sorted(set(grid.get_node_ids()) - set(met)), "query.greet", {}, timeout)
        conductors = [node for node, greeting in met.items() if greeting.get("conductor") == token.encode()]
        clients = {node: greeting["name"].decode() for node, greeting in met.items() if "name" in greeting}
        late = time.monotonic() > deadline
        if conductors and (late or len(clients) >= expected):
            return conductors[0], clients
        if late:
            raise TimeoutError("The key holder's node did not join.")
        time.sleep(0.2)


def _ask(grid: Grid, nodes: Collection[int], kind: str, parcel: Parcel, timeout: float) -> dict[int, Parcel]:
    """Every node's answer. One that failed or stayed silent has a "failure" in its place."""
    answers = {node: {"failure": f"it did not answer within {timeout:g} s".encode()} for node in nodes}
    content = to_content(parcel)
    messages = [Message(content, node, kind) for node in nodes]
    for reply in grid.send_and_receive(messages, timeout=timeout) if messages else ():
        failure = (
            {"failure": f"its node failed: {reply.error.reason}".encode()} if reply.has_error() else None
        )
        answers[reply.metadata.src_node_id] = failure or from_content(reply.content)
    return answers


def _summed(answers: Mapping[str, Parcel], public: bytes) -> Parcel:
    """Dropping a client would drop whole classes, so one failure ends the repair."""
    shapes = Counter(answer.get("shapes") for answer in answers.values()).most_common(1)[0][0]
    for name, answer in answers.items():
        if "sums" not in answer:
            return {"client": name.encode(), **answer}
    for name, answer in answers.items():
        if answer["shapes"] != shapes:
            return {"client": name.encode(), "failure": b"its answer has another shape than the others'"}
    size = sum(len(answer["sums"]) for answer in answers.values())
    total = add_up(public, [answer["sums"] for answer in answers.values()])
    return {"sums": total, "shapes": shapes or b"", "size": str(size).encode()}
