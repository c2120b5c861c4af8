"""``mgknn http`` as a process: killed, stopped, and behind TLS."""

import http.client
import itertools
import re
import shutil
import socket
import ssl
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest
import yaml
from click.testing import CliRunner

from mgknn.cli import main
from tests.faults.deployment import ROOT
from tests.http.serving import command, in_thread, receive
from tests.service.test_deployment import script
from tests.support import wait_until

SIZE = 20


def write_until_killed(points, writer, done):
    """Each round writes the writer's own points anew, and then changes all their payloads."""
    ids = range(writer * SIZE, (writer + 1) * SIZE)
    with suppress(OSError, http.client.HTTPException):
        for step in itertools.count(done[writer] + 1):
            if step % 2:
                reply = points.post("payload", points=[*ids], payload={"step": step})
            else:
                reply = points.put(ids, [[step, 0]] * SIZE, [{"step": step}] * SIZE)
            assert reply.result
            done[writer] = step


def check_writes(site, done):
    """Each one that was answered is there, and one that was not is whole or absent."""
    assert site.names() == ["kept"]
    found = site.at("alias").all(with_vector=True)
    assert [point["id"] for point in found] == [*range(len(done) * SIZE)]
    for writer, last in enumerate(done):
        own = found[writer * SIZE : (writer + 1) * SIZE]
        ((step, x),) = {(point["payload"]["step"], point["vector"][0]) for point in own}
        assert (step - last in (0, 1), x) == (True, step - step % 2)
        done[writer] = step


def test_kill_9_between_and_during_writes(tmp_path):
    folder, done = tmp_path / "data", [0, 0, 0]
    with command(folder, "--device", "cpu") as (site, _):
        points, n = site.create("kept"), len(done) * SIZE + 1
        assert points.put(range(n), [[0, 0]] * n, [{"step": 0}] * n).result
        assert site.alias("alias", "kept").result
        site.create("dropped")
        second = CliRunner().invoke(main, ["http", str(folder), "--port", "0"])
        assert (second.exit_code, "Another process serves" in second.stderr) == (2, True)
        assert site("DELETE /collections/dropped").result
        assert points.post("delete", points=[n - 1]).result
    for _ in range(2):
        with ThreadPoolExecutor(3) as pool, command(folder, "--device", "cpu") as (site, _):
            check_writes(site, done)
            goal = max(done) + 5
            work = [pool.submit(write_until_killed, site.at("kept"), w, done) for w in range(3)]
            wait_until(lambda: min(done) >= goal or any(each.done() for each in work))  # noqa: B023
        assert [each.result() for each in work] == [None] * 3
    with in_thread(folder) as site:
        check_writes(site, done)


def test_a_deletion_that_was_cut_short_is_finished(tmp_path):
    with in_thread(tmp_path) as site:
        site.create("gone")
        site.create("damaged")
    from mgknn.http.collections import catalog
    from mgknn.storage.folder import Folder

    records = catalog.read(folder := Folder(str(tmp_path))).collections
    catalog.change(folder, lambda known: known.drop("gone"))
    shutil.rmtree(tmp_path / records["damaged"].place)
    with in_thread(tmp_path) as site:
        wait_until(lambda: site("GET /readyz").status == 200)
        assert "cannot be opened" in site.at("damaged").post("count").error(503)
        assert site("DELETE /collections/damaged").result
    assert not [*(tmp_path / "collections").iterdir()]


def test_a_server_whose_folder_was_taken_over_acknowledges_no_write(tmp_path):
    with in_thread(tmp_path) as first:
        points = first.create("c")
        with in_thread(tmp_path) as second:
            assert second.at("c").put([1], [[0, 0]]).result
            assert points.put([2], [[0, 0]]).error(503)
            assert second.at("c").nearest([0, 0]) == [1]


def test_a_catalog_that_vanishes_is_not_an_empty_one(tmp_path):
    with in_thread(tmp_path) as site:
        site.create("c")
        (tmp_path / "catalog").rename(tmp_path / "away")
        wait_until(lambda: site("GET /collections/c/exists").status == 503)
        (tmp_path / "away").rename(tmp_path / "catalog")
        assert site.names() == ["c"]


def test_the_catalog_loses_no_change_and_stays_small(tmp_path):
    pytest.importorskip("msgspec")
    from mgknn.http.collections import catalog
    from mgknn.storage.folder import Folder

    folder, count = Folder(str(tmp_path)), catalog.KEPT + 8

    def add(n):
        catalog.change(folder, lambda known: known.add(catalog.Record(str(n), "", "")))

    with ThreadPoolExecutor(4) as pool:
        [*pool.map(add, range(40))]
    [*map(add, range(40, count))]
    assert len(catalog.read(folder).collections) == count
    assert len(folder.names("catalog")) == catalog.KEPT


def test_tls_and_a_key_and_then_sigterm_drains(tmp_path):
    if not shutil.which("openssl"):
        pytest.skip("needs openssl")
    cert, key, folder = tmp_path / "cert.pem", tmp_path / "key.pem", tmp_path / "data"
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    names = "-addext", "subjectAltName=IP:127.0.0.1"
    subprocess.run([*make.split(), *names, "-out", cert, "-keyout", key], check=True)
    options = "--tls-cert", cert, "--tls-key", key, "--device", "cpu"
    with command(folder, *options, MGKNN_API_KEY="the-key") as (site, process):
        with pytest.raises((OSError, http.client.HTTPException)):
            site("GET /")
        site.tls = ssl.create_default_context(cafile=cert)
        assert site("GET /collections").error(401)
        site.headers = {"api-key": "the-key"}
        points, body = site.create("c"), b'{"points": [{"id": 1, "vector": [0, 0]}]}'
        writing = site.send(f"PUT {points.path}", body[:5], {"Content-Length": str(len(body))})
        wait_until(lambda: site.metric("requests_in_flight") == 1)
        process.terminate()

        def is_closed():
            with suppress(ConnectionError), socket.create_connection(("127.0.0.1", site.port)):
                return False
            return True

        wait_until(is_closed)
        writing.send(body[5:])
        assert receive(writing).result
        assert process.wait(60) == 0
    log = folder.with_suffix(".log").read_text()
    assert "PUT /collections/{name}/points 'c' 200" in log
    assert "the-key" not in log
    assert "Traceback" not in log


def test_what_the_command_refuses(tmp_path, monkeypatch):
    pytest.importorskip("uvicorn")
    (junk := tmp_path / "junk").write_text("no certificate")
    # So that nothing listens beyond loopback, even if the guard were broken.
    with monkeypatch.context() as patch:
        patch.setattr(socket, "create_server", lambda *_, **__: pytest.fail("it would listen"))
        line, keyless = ["http", str(tmp_path), "--host", "0.0.0.0"], {"MGKNN_API_KEY": ""}
        done = CliRunner().invoke(main, line, env=keyless | {"MGKNN_READ_ONLY_API_KEY": None})
        assert (done.exit_code, "Set MGKNN_API_KEY" in done.stderr) == (2, True)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for options, cause in {
            ("--port", str(taken.getsockname()[1])): "in use",
            ("--share-port",): "needs --scheduler",
            ("--tls-cert", str(junk)): "go together",
            ("--tls-cert", str(junk), "--tls-key", str(junk), "--port", "0"): "in PEM",
        }.items():
            done = CliRunner().invoke(main, ["http", str(tmp_path), "--device", "cpu", *options])
            assert (done.exit_code, cause in done.stderr) == (2, True), done.stderr


@pytest.mark.gpu
def test_on_the_gpu(tmp_path):
    X, Q = np.split(np.random.default_rng(0).normal(size=(3032, 64)).astype(np.float32), [3000])
    distances = np.linalg.norm(X[None].astype(np.float64) - Q[:, None], axis=2)
    distances[:, 1::2] = distances[:, :100] = np.inf
    with command(tmp_path / "data", "--device", "gpu") as (site, _), ThreadPoolExecutor(8) as pool:
        points = site.create("c", 64)
        assert points.put(range(3000), X.tolist(), [{"odd": n % 2} for n in range(3000)]).result
        assert points.post("delete", points=[*range(100)]).result
        even = {"must_not": {"key": "odd", "match": {"value": 1}}}
        found = pool.map(lambda query: points.nearest(query, filter=even), Q.tolist())
        assert [*found] == distances.argsort()[:, :10].tolist()
        (point,) = points.post("query", query=X[200].tolist(), limit=1, with_vector=True).result[
            "points"
        ]
        assert (point["id"], point["vector"]) == (200, X[200].tolist())


def test_the_script_takes_the_containers_arguments(tmp_path):
    """Each gets as far as looking for its secret, and so listens nowhere."""
    compose = yaml.safe_load((ROOT / "deploy" / "compose.yaml").read_text())["services"]["http"]
    documents = yaml.safe_load_all((ROOT / "deploy" / "kubernetes.yaml").read_text())
    (deployment,) = (each for each in documents if each["kind"] == "Deployment")
    (pod,) = deployment["spec"]["template"]["spec"]["containers"]
    for arguments, mount in (compose["command"], "/run/secrets"), (pod["args"], "/run/tls"):
        defaults = (re.sub(r"\${\w+:-(.*)}", r"\1", each) for each in arguments)
        moved = [f"{tmp_path}{each}" if each.startswith("/") else each for each in defaults]
        assert f"cannot read {tmp_path}{mount}/client.yaml" in script(*moved, cwd=tmp_path).stderr
