"""The same apps on a SuperLink with SuperNodes, over TLS on loopback."""

import datetime
import ipaddress
import socket
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import psutil
import pytest
from blobs import federation, skewed_client
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from pytest_dnnfault import Deployment, RepairError, create_key, run_repair
from pytest_dnnfault.repair.flower.deployed import free_port, running


def write_certificate(folder):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "localhost")])
    certificate = (
        x509.CertificateBuilder(
            name, name, key.public_key(), 1, now - datetime.timedelta(1), now + datetime.timedelta(1)
        )
        .add_extension(
            x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]), False
        )
        .add_extension(x509.BasicConstraints(True, None), True)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    (folder / "tls.pem").write_bytes(certificate.public_bytes(pem))
    (folder / "tls.key").write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    return str(folder / "tls.pem"), str(folder / "tls.key")


def wait_for(port):
    for _ in range(600):
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.1)
    raise TimeoutError(f"Nothing listens on port {port}.")


@contextmanager
def deployment(folder, *node_configs):
    certificate, tls_key = write_certificate(folder)
    port = free_port()
    create_key(folder / "key")
    with ExitStack() as processes:
        tls = ["--ssl-certfile", certificate, "--ssl-ca-certfile", certificate, "--ssl-keyfile", tls_key]
        processes.enter_context(
            running(["flower-superlink", "--host", "127.0.0.1", "--port", str(port), *tls], folder, "link")
        )
        wait_for(port)
        for number, extra in enumerate(node_configs):
            config = f"name='client {number + 1}' loader='blobs:load_node' key='{folder / 'key'}' part={2 * number} {extra}"
            link = ["--superlink", f"127.0.0.1:{port}", "--root-certificates", certificate]
            own = ["--host", "127.0.0.1", "--port", str(free_port()), "--node-config", config]
            processes.enter_context(running(["flower-supernode", *link, *own], folder, f"node{number}"))
        yield Deployment(
            f"127.0.0.1:{port}", clients=len(node_configs), key=folder / "key", root_certificates=certificate
        )


@pytest.fixture(autouse=True)
def _no_process_is_left(monkeypatch, tmp_path):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent))
    monkeypatch.setenv("STARTED_BY_TEST", str(tmp_path))
    yield
    found = psutil.process_iter(["environ", "cmdline"])
    assert not [
        p.info["cmdline"] for p in found if (p.info["environ"] or {}).get("STARTED_BY_TEST") == str(tmp_path)
    ]


def test_a_deployment_repairs_as_one_process_does(tmp_path):
    with deployment(tmp_path, "", "") as clients:
        repair = run_repair(federation(clients=clients), rounds=1, control=False, timeout=180)
    local = run_repair(federation(clients=[skewed_client(0), skewed_client(2)]), rounds=1, control=False)
    repair.assert_gain(0)
    np.testing.assert_array_equal(repair.after.predictions, local.after.predictions)
    np.testing.assert_array_equal(repair.history, local.history)


def test_a_node_that_hangs_is_named(tmp_path):
    with (
        deployment(tmp_path, "sleep=600") as clients,
        pytest.raises(RepairError, match="'client 1' failed: it did not answer"),
    ):
        run_repair(federation(clients=clients), timeout=25)
