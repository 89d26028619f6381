"""The documented deployment, over TLS on loopback. All tests share one server and its clients."""

import datetime
import os
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

import httpx
import numpy as np
import pytest
import torch
from blobs import blobs, federation, skewed_client, weak_model
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from pytest_dnnfault import Deployment, RepairError, Subject, create_key, harden, run_repair
from pytest_dnnfault.repair.flower.connection import connected, trusting
from pytest_dnnfault.repair.transport.messages import Greeting

PROGRAM = [sys.executable, "-m", "pytest_dnnfault.repair"]
APP = """
[project]
name = "marker"
version = "1.0.0"
description = "Writes a file"
license = "MIT"
dependencies = []

[tool.flwr.app]
publisher = "client"

[tool.flwr.app.components]
serverapp = "marker:server"
clientapp = "marker:client"
"""
MARKER = """
from pathlib import Path
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

Path({marker!r}).touch()
server = ServerApp()
client = ClientApp()
server.main()(lambda grid, context: None)
"""


def write_certificate(folder):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "localhost")])
    certificate = (
        x509.CertificateBuilder(
            name, name, key.public_key(), 1, now - datetime.timedelta(1), now + datetime.timedelta(1)
        )
        .add_extension(x509.SubjectAlternativeName([x509.DNSName("localhost")]), False)
        .add_extension(x509.BasicConstraints(True, None), True)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    (folder / "tls.pem").write_bytes(certificate.public_bytes(pem))
    (folder / "tls.key").write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    return str(folder / "tls.pem"), str(folder / "tls.key")


def wait_until(condition, what):
    for _ in range(1200):
        if condition():
            return
        time.sleep(0.1)
    raise TimeoutError(f"This never happened: {what}.")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def environment(folder):
    paths = [str(Path(__file__).parent), os.environ.get("PYTHONPATH", "")]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(paths), "FLWR_HOME": str(folder)}


@contextmanager
def running(folder, log_name, *arguments):
    command = [*PROGRAM, *map(str, arguments)]
    with (folder / log_name).open("wb") as log:
        process = subprocess.Popen(command, env=environment(folder), stdout=log, stderr=log)
    try:
        yield
        process.terminate()
        process.wait(30)
    finally:
        process.kill()
        process.wait()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("deployment")


@pytest.fixture(scope="module")
def deployment(folder):
    certificate, private_key = write_certificate(folder)
    create_key(folder / "key")
    port = free_port()
    # The certificate names only the host.
    address = f"localhost:{port}"
    with ExitStack() as processes:
        tls = ["--certificate", certificate, "--private-key", private_key]
        server = ["server", "--port", port, *tls, "--token", folder / "token"]
        processes.enter_context(running(folder, "server.log", *server))
        for name, part in (("client 1", 0), ("client 2", 2)):
            client = ["client", address, "--name", name, "--root-certificates", certificate]
            client += ["--key", folder / "key", "--loader", "blobs:load_node"]
            client += ["--config", f"part={part} folder='{folder}'"]
            processes.enter_context(running(folder, f"{name}.log", *client))
        wait_until(lambda: (folder / "server.log").read_text().count("has joined") == 2, "both clients join")
        yield Deployment(
            address, clients=2, token=folder / "token", key=folder / "key", root_certificates=certificate
        )


@contextmanager
def own_node(deployment):
    """A node that the server has just asked who it is."""
    with connected(deployment.address, trusting(deployment.root_certificates)) as connection:
        connection.receive(60)
        yield connection


def test_a_client_cannot_start_a_run_of_its_own(deployment, folder):
    marker = folder / "marker"
    (folder / "app").mkdir()
    (folder / "app" / "pyproject.toml").write_text(APP)
    (folder / "app" / "marker.py").write_text(MARKER.format(marker=str(marker)))
    (folder / "config.toml").write_text(
        f"[superlink]\ndefault = 'ours'\n[superlink.ours]\naddress = '{deployment.address}'\n"
        f"root-certificates = '{deployment.root_certificates}'\n"
    )
    command = [Path(sys.executable).with_name("flwr"), "run", folder / "app", "ours"]
    done = subprocess.run(command, env=environment(folder), capture_output=True, text=True, timeout=120)
    assert done.returncode != 0
    assert "Not Found" in done.stdout + done.stderr

    repair = run_repair(federation(clients=deployment), rounds=1, control=False)
    repair.assert_gain(0)
    assert not marker.exists()


def test_the_server_has_only_the_routes_of_the_fleet(deployment):
    from flwr.supercore.protobuf.translation import PROTOBUF_MEDIA_TYPE, PROTOBUF_REQUEST_TYPES

    others = [path for _, path in PROTOBUF_REQUEST_TYPES if not path.startswith("/v1/fleet/")]
    assert any("start-run" in path for path in others)
    headers = {"content-type": PROTOBUF_MEDIA_TYPE}
    with httpx.Client(verify=trusting(deployment.root_certificates), headers=headers) as client:
        assert {client.post(f"https://{deployment.address}{path}").status_code for path in others} == {404}


def test_a_client_cannot_start_a_repair(deployment, folder):
    assert (folder / "token").stat().st_mode & 0o077 == 0
    with pytest.raises(RepairError, match="the token is not the server's"):
        run_repair(federation(clients=replace(deployment, token=deployment.key)))


def test_a_node_cannot_send_in_anothers_name(deployment):
    with own_node(deployment) as connection:
        connection._latest.metadata.dst_node_id += 1
        with pytest.raises(httpx.HTTPStatusError, match="403"):
            connection.reply(Greeting("client 1", b"", b""))


def test_a_deployment_repairs_as_one_process_does_and_ignores_a_stranger(deployment, folder):
    with own_node(deployment) as connection:
        connection.reply(Greeting("stranger", b"", b"another key"))
        wait_until(lambda: "stranger" in (folder / "server.log").read_text(), "the stranger joins")
        repair = run_repair(federation(clients=deployment), rounds=1, timeout=float("inf"))
    local = run_repair(federation(clients=[skewed_client(0), skewed_client(2)]), rounds=1)
    assert repair.after.accuracy > repair.before.accuracy
    np.testing.assert_array_equal(repair.after.predictions, local.after.predictions)
    np.testing.assert_array_equal(repair.control.predictions, local.control.predictions)
    np.testing.assert_array_equal(repair.history, local.history)


def test_a_deployment_hardens_as_one_process_does(deployment):
    model = weak_model()
    model[0].weight.data *= 1.5
    subject = Subject(model, *blobs(300, 3))
    clients = [deployment, [skewed_client(0), skewed_client(2)]]
    remote, local = (harden(subject, federation(clients=each)).model for each in clients)
    inputs = torch.tensor(blobs(300, 4)[0]) * torch.linspace(0, 10, 300)[:, None]
    assert torch.equal(remote(inputs), local(inputs))
    assert not torch.equal(remote(inputs), model(inputs))


def test_a_loader_that_fails_gives_its_reason_at_once(deployment, folder):
    (folder / "client 2 is broken").touch()
    try:
        with pytest.raises(RepairError, match="'client 2' failed: OSError: no disk"):
            run_repair(federation(clients=deployment), timeout=float("inf"))
    finally:
        (folder / "client 2 is broken").unlink()


def test_mistakes(deployment):
    with pytest.raises(RepairError, match=r"Expected 3 clients.* 2 joined: 'client 1', 'client 2'"):
        run_repair(federation(clients=replace(deployment, clients=3)), timeout=0.5)
    with pytest.raises(RepairError, match="'client 1' failed: it has a key, and does not answer unencrypted"):
        run_repair(federation(clients=deployment), encrypt=False)
    with pytest.raises(RepairError, match=r"cannot be used.*certificate verify failed"):
        run_repair(federation(clients=replace(deployment, root_certificates=None)))


def test_a_client_needs_a_key_unless_it_says_otherwise(deployment):
    command = [*PROGRAM, "client", deployment.address, "--name", "north", "--loader", "blobs:load_node"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 2
    assert "--key --unencrypted is required" in done.stderr


def test_a_node_that_hangs_is_named(deployment, folder):
    (folder / "client 1").touch()
    try:
        with pytest.raises(RepairError, match="'client 1' failed: it did not answer within 3 s"):
            run_repair(federation(clients=deployment), timeout=3)
    finally:
        (folder / "client 1").unlink()
