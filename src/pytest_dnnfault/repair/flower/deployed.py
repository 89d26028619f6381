"""Runs the two apps on a SuperLink. This process joins through a SuperNode of its own."""

import json
import os
import secrets
import socket
import subprocess
import sysconfig
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from ..federation import Deployment
from ..messages import RepairError
from . import QUIET
from .conductor import Conductor
from .mailbox import Mailbox

_CONNECTION = "dnnfault"
_STATUS_SECONDS, _COMMAND_SECONDS = 20, 60
_APP = """\
[project]
name = "dnnfault-repair"
version = "1.0.0"
description = "Federated repair"
license = "MIT"
dependencies = []

[tool.flwr.app]
publisher = "pytest-dnnfault"

[tool.flwr.app.components]
serverapp = "dnnfault_server:app"
clientapp = "dnnfault_client:app"

[tool.flwr.app.config]
conductor = "{token}"
clients = {clients}
timeout = {timeout}
"""


def run_deployed(deployment: Deployment, conductor: Conductor, timeout: float) -> None:
    conductor.expected = deployment.clients
    with tempfile.TemporaryDirectory(prefix="dnnfault-") as temporary:
        folder, token = Path(temporary), secrets.token_hex(8)
        certificates = (
            str(Path(deployment.root_certificates).resolve()) if deployment.root_certificates else None
        )
        _write_files(folder, deployment, certificates, token, timeout)
        node = [
            *(
                "flower-supernode",
                "--superlink",
                deployment.address,
                "--host",
                "127.0.0.1",
                "--port",
                str(free_port()),
            ),
            *(("--root-certificates", certificates) if certificates else ()),
            *("--node-config", f"conductor='{token}' mailbox='{folder}'", *deployment.node_arguments),
        ]
        with running(node, folder, "node") as process:
            run = _flwr(folder, "run", str(folder / "app"), _CONNECTION)["run-id"]
            try:
                _conduct(conductor, folder, run, process, timeout)
            finally:
                # This also ends the work of a client that hangs. A run that has ended refuses, which is fine.
                with suppress(RepairError):
                    _flwr(folder, "stop", run, _CONNECTION)


def _conduct(
    conductor: Conductor, folder: Path, run: str, node: subprocess.Popen[bytes], timeout: float
) -> None:
    mailbox, heard, checked = Mailbox(folder), time.monotonic(), time.monotonic()
    while not conductor.finished:
        if (report := mailbox.report()) is not None:
            mailbox.reply(conductor(report))
            heard = checked = time.monotonic()
        elif node.poll() is not None:
            raise RepairError(
                f"This process's SuperNode stopped:\n{(folder / 'node.log').read_text()[-2000:]}"
            )
        elif time.monotonic() - heard > 2 * timeout + _COMMAND_SECONDS:
            raise RepairError(f"The SuperLink has been silent for {time.monotonic() - heard:.0f} s.")
        elif time.monotonic() - checked > _STATUS_SECONDS:
            status = _flwr(folder, "list", _CONNECTION, "--run-id", run)["runs"][0]
            if status["status"].startswith("finished"):
                raise RepairError(
                    f"The Flower run ended early: {status['status']} {status.get('status-details', '')}"
                )
            checked = time.monotonic()
        time.sleep(0.02)


def _write_files(
    folder: Path, deployment: Deployment, certificates: str | None, token: str, timeout: float
) -> None:
    """A bundle that only names the installed apps, and a connection that only names this SuperLink."""
    (app := folder / "app").mkdir()
    (app / "pyproject.toml").write_text(
        _APP.format(token=token, clients=deployment.clients, timeout=float(timeout))
    )
    for side in ("server", "client"):
        (app / f"dnnfault_{side}.py").write_text(f"from {__package__} import {side}\n\napp = {side}.app\n")
    lines = ["[superlink]", f'default = "{_CONNECTION}"', f"[superlink.{_CONNECTION}]"]
    lines += [f"address = {json.dumps(deployment.address)}"]
    lines += [f"root-certificates = {json.dumps(certificates)}"] if certificates else []
    (folder / "config.toml").write_text("\n".join(lines))


def _environment(home: Path) -> dict[str, str]:
    # Flower starts its helpers by name, so this Python's scripts must be on the path.
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])
    return {**os.environ, **QUIET, "FLWR_HOME": str(home), "PATH": path}


def _flwr(home: Path, *arguments: str) -> dict[str, Any]:
    command = ["flwr", *arguments, "--format", "json"]
    try:
        done = subprocess.run(
            command,
            env=_environment(home),
            cwd=home,
            capture_output=True,
            text=True,
            timeout=_COMMAND_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise RepairError(
            f"The SuperLink did not answer `flwr {arguments[0]}` within {_COMMAND_SECONDS} s."
        ) from None
    with suppress(json.JSONDecodeError):
        answer: dict[str, Any] = json.loads(done.stdout)
        if answer.get("success"):
            return answer
    raise RepairError(f"`flwr {arguments[0]}` failed: {done.stdout}{done.stderr}")


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


@contextmanager
def running(command: Sequence[str], home: Path, name: str) -> Iterator[subprocess.Popen[bytes]]:
    """Run one of Flower's programs for a while, and leave none of its processes behind."""
    with (home / f"{name}.log").open("wb") as log:
        process = subprocess.Popen(
            command, env=_environment(home), stdin=subprocess.DEVNULL, stdout=log, stderr=log
        )
    root = psutil.Process(process.pid)
    try:
        yield process
    finally:
        family = [root, *root.children(recursive=True)] if process.poll() is None else []
        # A SuperNode that is asked to stop signs off, so that the next repair does not wait for it.
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(10)
        for member in family:
            with suppress(psutil.NoSuchProcess):
                member.kill()
        process.wait()
