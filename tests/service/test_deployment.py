"""``deploy/cluster.sh`` for real, on the loopback interface; and the container files as text."""

import itertools
import os
import shutil
import signal
import socket
import ssl
import subprocess
import sys
from contextlib import ExitStack, suppress
from types import SimpleNamespace

import dask
import numpy as np
import psutil
import pytest
import yaml
from distributed import Client

import mgknn
from tests.faults import injection
from tests.faults.deployment import ROOT, environment
from tests.oracle import assert_exact, assert_identical
from tests.service import visitor
from tests.service.scraping import scrape
from tests.support import wait_until

SCRIPT = ROOT / "deploy" / "cluster.sh"


def free_ports(count):
    """Below those that the system hands out, so that no other test's cluster takes them first."""

    def is_free(port):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return True

    return list(
        itertools.islice(filter(is_free, range(20_000 + os.getpid() % 999 * 10, 2**15)), count)
    )


def script(*arguments, cwd, path=SCRIPT):
    env = {**environment(cwd), "PYTHON": sys.executable}
    return subprocess.run(
        ["bash", path, *arguments], cwd=cwd, env=env, capture_output=True, text=True, timeout=60
    )


def group(leader):
    members = []
    for process in psutil.process_iter():
        with suppress(OSError):
            if os.getpgid(process.pid) == leader and injection.alive(process.pid):
                members.append(process)
    return members


@pytest.fixture(scope="module", params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def service(request, tmp_path_factory):
    if not shutil.which("openssl"):
        pytest.skip("needs openssl")
    folder, (port, page) = tmp_path_factory.mktemp("a service"), free_ports(2)
    X, Q = np.split(np.random.default_rng(0).normal(size=(3020, 32)).astype(np.float32), [3000])
    index = mgknn.Index.build(X, device=request.param)
    index.save(folder / "it's an index")
    mgknn.Index.create(2, path=folder / "a=b", device="cpu").close()
    np.save(folder / "queries.npy", Q)
    assert_exact(X, Q, 10, expected := index.search(Q))
    assert script("certificates", cwd=folder).returncode == 0

    command = ["bash", SCRIPT, "all", "--serve", "the products=it's an index", "--port", str(port)]
    command += ["--serve-writable", "live=a=b"]
    command += ["--metrics", f"127.0.0.1:{page}", *["--cpu", "2"] * (request.param == "cpu")]
    (scratch := folder / "scratch").mkdir()
    env = {**environment(folder), "PYTHON": sys.executable, "TMPDIR": str(scratch)}
    # The shell still names the certificates of an earlier set.
    assert script("certificates", "--tls", "old", cwd=folder).returncode == 0
    env["DASK_CONFIG"] = "old/client.yaml"
    # Its output is shown if a test fails.
    process = subprocess.Popen(command, cwd=folder, env=env, start_new_session=True)
    certificate = yaml.safe_load((folder / "tls" / "client.yaml").read_text())
    address = f"tls://127.0.0.1:{port}"
    try:
        with (
            dask.config.set(
                dask.config.merge({"distributed": dask.config.get("distributed")}, certificate)
            ),
            Client(address, set_as_default=False, timeout=120) as client,
        ):
            client.wait_for_workers(2 if request.param == "cpu" else 1, timeout=120)
            device = request.param
            yield SimpleNamespace(**locals())
        process.terminate()
        assert process.wait(120) == 0
        wait_until(lambda: not group(process.pid))
        assert not [*scratch.glob("tmp.*"), *folder.glob("dask-scratch-space*/mgknn-*/*")]
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def visit(service, names, *options):
    """Query from a process for each name at once, which has only the client's file to go by."""
    folder = service.folder
    env = {**environment(folder), "DASK_CONFIG": str(folder / "tls" / "client.yaml")}
    command = [sys.executable, "-m", visitor.__name__, str(service.port), folder / "queries.npy"]
    with ExitStack() as stack:
        visitors = []
        for name in names:
            visitors.append(
                stack.enter_context(subprocess.Popen([*command, folder / name, *options], env=env))
            )
            stack.callback(visitors[-1].kill)
        codes = {each.wait(120) for each in visitors}
    if codes == {visitor.NO_PRIVILEGE}:
        pytest.skip("needs the privilege to make a network namespace")
    assert codes == {0}
    for name in names:
        with np.load(folder / f"{name}.npz") as found:
            assert_identical(found.values(), service.expected)


def test_two_clients_query_the_served_index(service, cli):
    index = mgknn.attach("the products", client=service.client)

    def queries():
        index.status()  # It waits for the workers' latest counts.
        return scrape(service.page).total("mgknn_queries_total")

    before = queries()
    visit(service, ["first", "second"])
    assert queries() - before == 40
    assert "the products" in cli(f"status --scheduler {service.address}")
    workers = index.status()["workers"].values()
    assert {worker["device"] == "CPU" for worker in workers} == {service.device == "cpu"}


def test_an_index_is_served_for_writing(service):
    wait_until(lambda: "live" in mgknn.published(client=service.client))
    with mgknn.attach("live", client=service.client) as index:
        assert index.upsert([[1, 2]]).tolist() == [0]


def test_a_client_that_reaches_only_the_scheduler(service):
    visit(service, ["fenced"], "--fenced")


def test_strangers_are_refused(service, tmp_path):
    listening = {
        connection.laddr
        for process in group(service.process.pid)
        for connection in process.net_connections()
        if connection.status == psutil.CONN_LISTEN
    }
    assert {host for host, _ in listening} == {"127.0.0.1"}

    def greeted(port, role_file):
        """Dask speaks first, to whomever it lets in."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        if role_file:
            pair = yaml.safe_load(role_file.read_text())["distributed"]["comm"]["tls"]["client"]
            (tmp_path / "pair.pem").write_text(pair["cert"] + pair["key"])
            context.load_cert_chain(tmp_path / "pair.pem")
        with (
            suppress(ssl.SSLError, ConnectionError),
            context.wrap_socket(socket.create_connection(("127.0.0.1", port), 60)) as connection,
        ):
            return bool(connection.recv(1))
        return False

    assert script("certificates", cwd=tmp_path).returncode == 0
    workers = service.client.scheduler_info()["workers"]
    for address in service.address, *workers, *(worker["nanny"] for worker in workers.values()):
        port = int(address.rpartition(":")[2])
        assert greeted(port, service.folder / "tls" / "client.yaml")
        assert not greeted(port, None)
        assert not greeted(port, tmp_path / "tls" / "client.yaml")


def test_it_survives_a_segfault_and_a_restart_of_the_scheduler(service, tmp_path):
    client, index = service.client, mgknn.attach("the products", client=service.client)
    trap = injection.Trap(client, tmp_path, "search", injection.segfault)
    assert_identical(index.search(service.Q), service.expected)
    assert not injection.alive(trap.pid)

    old = client.scheduler_info()["id"]
    wait_until(lambda: {w["state"] for w in index.status()["workers"].values()} == {"up"})
    os.kill(client.run_on_scheduler(os.getpid), signal.SIGKILL)

    def reconnected():
        with suppress(OSError):
            return client.status == "running" and client.scheduler_info()["id"] != old

    wait_until(reconnected, 120)
    assert_identical(index.search(service.Q), service.expected)


def test_the_script_refuses_what_is_wrong(tmp_path):
    (tmp_path / "full").mkdir()
    (tmp_path / "full" / "client.yaml").write_text("mine")
    for line, cause in {
        "certificates --tls full": "full is not empty",
        "scheduler": "run 'cluster.sh certificates' first",
        "workers tcp://127.0.0.1:1": "must begin with tls://",
        "all --serve index": "NAME=PATH",
        "scheduler --serve a-b=x --serve a_b=y": "which are one name",
        "all --cpu": "needs a value",
    }.items():
        done = script(*line.split(), cwd=tmp_path)
        assert (done.returncode, cause in done.stderr) == (2, True), done.stderr
    assert (tmp_path / "full" / "client.yaml").read_text() == "mine"
    with socket.create_server(("127.0.0.1", 0)) as taken:
        script("certificates", cwd=tmp_path)
        port = str(taken.getsockname()[1])
        done = script("scheduler", "--port", port, "--metrics", "127.0.0.1:0", cwd=tmp_path)
    assert (done.returncode, "could not start" in done.stderr) == (2, True), done.stderr


def test_the_script_does_not_start_without_its_settings(tmp_path):
    done = script("scheduler", cwd=tmp_path, path=shutil.copy(SCRIPT, tmp_path))
    assert (done.returncode, "whole deploy folder" in done.stderr) == (2, True), done.stderr


def test_the_settings_exist():
    def leaves(tree, *path):
        for key, value in tree.items():
            yield from leaves(value, *path, key) if isinstance(value, dict) else [(*path, key)]

    for name in "dask.yaml", "trusted-fabric.yaml":
        for path in leaves(yaml.safe_load((ROOT / "deploy" / name).read_text())):
            assert dask.config.get(".".join(path), "absent") != "absent" or path[0] == "logging"


def test_the_containers_commands_are_ones_that_the_script_takes(tmp_path):
    """Each gets as far as looking for its secret, which is mounted where it looks."""
    compose = yaml.safe_load((ROOT / "deploy" / "compose.yaml").read_text())
    cluster, *_ = yaml.safe_load_all((ROOT / "deploy" / "kubernetes.yaml").read_text())
    for role, name in ("scheduler", "scheduler"), ("worker", "workers"):
        service, (pod,) = compose["services"][name], cluster["spec"][role]["spec"]["containers"]
        variables = {f"$({each['name']})": each["value"] for each in pod["env"]}
        (mount,) = (each["mountPath"] for each in pod["volumeMounts"] if each["name"] == "tls")
        for arguments, secret in [
            (service["command"], f"/run/secrets/{service['secrets'][0]}"),
            ([variables.get(each, each) for each in pod["args"]], f"{mount}/{role}.yaml"),
        ]:
            # Under a folder of the test's, where there is surely no secret to start with.
            moved = [f"{tmp_path}{a}" if a.startswith("/run/") else a for a in arguments]
            assert f"cannot read {tmp_path}{secret}" in script(*moved, cwd=tmp_path).stderr
