"""What mgknn relies on that Dask does not promise. After an upgrade, these say what has changed."""

import ast
import asyncio
import concurrent.futures
import copyreg
import functools
import inspect
import pickle
import threading
import tomllib
import warnings
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import distributed
import pytest
from distributed import Client, LocalCluster, Scheduler, Worker, WorkerPlugin, get_worker
from distributed.core import Status
from distributed.deploy.spec import SpecCluster
from distributed.http.scheduler.prometheus.core import PrometheusHandler
from sklearn.base import BaseEstimator
from tornado.httpclient import AsyncHTTPClient

import mgknn
from mgknn.cluster.protocol import checkup, dask_internals
from mgknn.cluster.protocol.dask_internals import support

PACKAGE = Path(mgknn.__file__).parent


def on_a_cluster(test):
    """A scheduler, a worker and a client, all on the test's own event loop."""

    async def run():
        where = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "protocol": "tcp"}
        async with (
            asyncio.timeout(120),
            LocalCluster(n_workers=1, processes=False, asynchronous=True, **where) as cluster,
            Client(cluster, asynchronous=True, set_as_default=False) as client,
        ):
            await test(cluster.scheduler, cluster.workers[0], client)

    def wrapped():
        asyncio.run(run())

    return wrapped


async def until(condition):
    while not condition():
        await asyncio.sleep(0.005)


def _address(dask_worker):
    return dask_worker.address


def _secede():
    before = dask_internals.running_tasks(worker := get_worker())
    dask_internals.leave_room_for_tasks()
    asyncio.run(asyncio.wait_for(until(lambda: worker.state.long_running), 60))
    return before, dask_internals.running_tasks(worker)


@on_a_cluster
async def test_what_the_nodes_know(scheduler, worker, client):
    assert client in Client._instances
    assert all(map(dask_internals.on_loop_of, [scheduler, worker, client]))
    assert (scheduler in Scheduler._instances, worker in Worker._instances) == (True, True)
    assert dask_internals.on_loop_of_cluster(scheduler.address)
    for node in worker, client:
        assert dask_internals.scheduler_address(node) == scheduler.address
        assert dask_internals.is_running(node)
    assert (dask_internals.is_idle(worker), worker.state.waiting) == (True, set())
    assert await client.submit(_secede) == (1, 1)

    assert not dask_internals.is_paused(scheduler, worker.address)
    worker.periodic_callbacks["memory_monitor"].stop()
    worker.status = Status.paused
    await until(lambda: dask_internals.is_paused(scheduler, worker.address))

    await dask_internals.add_plugin(worker, plugin := WorkerPlugin(), "ours")
    assert worker.plugins["ours"] is plugin

    await AsyncHTTPClient().fetch(f"http://127.0.0.1:{scheduler.http_server.port}/metrics")
    assert PrometheusHandler._collectors
    assert dask_internals.is_being_scraped(scheduler)
    assert not dask_internals.is_being_scraped(object())


@on_a_cluster
async def test_messages_of_our_own(scheduler, worker, client):
    heard, pool = [], client.rpc
    dask_internals.add_stream_handler(scheduler, "ours", lambda **fields: heard.append(fields))
    dask_internals.send_on_stream(client, "ours", number=1)
    await until(lambda: heard)
    assert heard[0]["number"] == 1

    async def twice(comm):
        await comm.write("first")
        await comm.write("second")
        return dask_internals.NO_REPLY

    dask_internals.add_handlers(worker, {"ours": twice})
    dialling = asyncio.ensure_future(pool.connect(worker.address))
    await asyncio.sleep(0)
    assert pool._connecting[worker.address]
    pool.reuse(worker.address, pooled := await dialling)
    async with dask_internals.connection(client, worker.address, 60) as comm:
        assert comm is pooled
        assert comm in pool.occupied[worker.address]
        await comm.write({"op": "ours"})
        assert [await comm.read(), await comm.read()] == ["first", "second"]
        assert await dask_internals.run_remotely(comm, _address) == worker.address
        with pytest.raises(RuntimeError, match="ValueError"):
            await dask_internals.run_remotely(comm, functools.partial(pickle.dumps, 0, 99))
    pooled.abort()
    dask_internals.comms._forget_dead_addresses(pool)
    assert worker.address not in pool.available

    async with dask_internals.connection(client, scheduler.address, 60) as comm:
        await dask_internals.add_scheduler_plugin(comm, distributed.SchedulerPlugin(), "ours")
    assert "ours" in scheduler.plugins
    assert worker.periodic_callbacks["heartbeat"].is_running()


#: Dask's own Event would start a default client on the worker, which can outlive the test.
_gate = threading.Event()


def _at_the_gate(_):
    _gate.wait(60)


@on_a_cluster
async def test_what_clients_wait_for(scheduler, worker, client):
    _gate.clear()
    await (first := client.submit(int, key="first"))
    gate = client.submit(_at_the_gate, first, key="gate")
    last = client.submit(int, gate, key="last")
    del gate
    await until(lambda: "last" in scheduler.tasks and not scheduler.tasks["gate"].who_wants)
    assert dask_internals.awaited_keys(scheduler, ["first", "unknown"]) == ["last"]
    assert dask_internals.keys_held_up(scheduler, worker.address, client.id) == {"gate"}
    await until(lambda: not dask_internals.is_idle(worker))
    assert dask_internals.keys_held_up(scheduler, worker.address, "another client") == set()
    dask_internals.cancel(scheduler, ["last"], "the reason")
    await until(last.cancelled)
    with pytest.raises(concurrent.futures.CancelledError, match="the reason"):
        await last
    assert scheduler.tasks.keys() == {"first"}
    _gate.set()


class Counter:
    def one(self):
        return 1


@on_a_cluster
async def test_dask_goes_through_the_patches(scheduler, worker, client):
    dask_internals.keep_workers(scheduler, lambda: 7)
    assert await client.scheduler.adaptive_target() == 7

    stealing = scheduler.extensions["stealing"]
    stealing.in_flight_tasks["gone"] = stealing.in_flight_occupancy["gone"] = 0
    dask_internals.forget_dead_workers(scheduler)
    assert "gone" not in {*stealing.in_flight_tasks, *stealing.in_flight_occupancy}

    seen = []

    @contextmanager
    def around():
        seen.append("call")
        yield

    async def before(address):
        seen.append("before")

    dask_internals.surround_users_calls(worker, around)
    await client.run(int)
    with client.as_current():
        actor = await client.submit(Counter, actor=True)
        assert await actor.one() == 1
    assert seen == ["call", "call"]

    # With the only copy of a result, the only worker cannot retire.
    await (kept := client.submit(int))
    dask_internals.surround_retirement(scheduler, before, seen.append)
    await client.retire_workers([worker.address])
    assert (seen[2:], kept.status) == (["before", worker.address], "finished")
    # A task follows the scheduler's changes of status. One that reached the worker while it closed
    # would make it close twice, which takes Dask 30 s.
    await client.submit(int, pure=False)

    dask_internals.spare_restarting_workers(scheduler)
    patched = client.cluster._update_worker_status
    client.cluster._update_worker_status = lambda *news: seen.append(news) or patched(*news)
    await worker.close()
    await until(lambda: ("remove", worker.address) in seen)
    assert "lost-worker-timeout" in inspect.getsource(SpecCluster._update_worker_status)


def test_a_work_directory_is_purged_once_its_lock_is_free(tmp_path):
    nanny = SimpleNamespace(local_directory=str(tmp_path))
    (stale := tmp_path / "mgknn-stale").mkdir()
    (tmp_path / "mgknn-stale.dirlock").touch()
    ours = dask_internals.work_directory(nanny)
    assert (Path(ours.dir_path).parent, stale.exists()) == (tmp_path, False)
    ours.release()


def _private_names(tree):
    """Those that it uses, and those that it defines."""
    used, defined = set(), set()
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(attr=name, ctx=ast.Store()) | ast.Name(id=name, ctx=ast.Store()):
                defined.add(name)
            case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name):
                defined.add(name)
            case ast.Attribute(attr=name):
                used.add(name)
            case ast.Call(ast.Name("getattr" | "hasattr"), [_, ast.Constant(str(name)), *_]):
                used.add(name)
    return [{n for n in names if n[0] == "_" and n[-2:] != "__"} for names in (used, defined)]


def test_no_private_name_of_dasks_is_used_elsewhere():
    """A private name that mgknn does not define is someone else's."""
    used, ours = set(), set()
    for path in PACKAGE.rglob("*.py"):
        if "dask_internals" in path.parts:
            continue
        tree = ast.parse(path.read_text(encoding="utf-8"))
        names, defined = _private_names(tree)
        used, ours = used | names, ours | defined
        for node in ast.walk(tree):
            if isinstance(node, ast.Import | ast.ImportFrom):
                for alias in node.names:
                    name = f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".")
                    assert not (name.startswith(("dask.", "distributed.")) and "._" in name), path
    # scikit-learn's; UCXX's; a named tuple's; and fsspec's, which is public despite its name.
    others = "_fit_X", "_input_port", "_fields", "_replace", "_cat_file"
    not_dasks = {*dir(BaseEstimator), *dir(copyreg), *others}
    assert used - ours <= not_dasks
    assert not used & {name.rpartition(".")[2] for name in support.NEEDED}


def test_the_tests_run_on_the_tested_range():
    text = (Path(__file__).parents[2] / "pyproject.toml").read_text()
    for name in "dask", "distributed":
        pin = "{}>={},<={}".format(name, *support.TESTED)
        assert pin in tomllib.loads(text)["dependency-groups"]["test"]
    assert (support.lacking(), support.untested()) == (None, None)


@pytest.fixture
def unchecked():
    support.check.cache_clear()
    yield
    support.check.cache_clear()


def dask_finding():
    return next(each for each in checkup.examine().checks if each.subject == "Dask")


@pytest.mark.parametrize("version", ["2026.7.0", "2026.11.1", "2027.1.0+3.gabc"])
def test_an_untested_dask_gets_one_warning(shared_cluster, unchecked, monkeypatch, version):
    client = shared_cluster(1)
    monkeypatch.setattr(distributed, "__version__", version)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RuntimeWarning)
        assert mgknn.published(client=client) == mgknn.published(client=client)
    (text,) = (str(each.message) for each in caught)
    assert f"{' to '.join(support.TESTED)}, but distributed is {version}" in text
    assert (version in dask_finding().fact, dask_finding().label) == (True, "warn")


def test_a_dask_that_lacks_something_is_refused(shared_cluster, unchecked, monkeypatch):
    client = shared_cluster(1)
    support.check.cache_clear()
    monkeypatch.delattr(Scheduler, "_track_retire_worker")
    for way_in in client, client.scheduler.address:
        with pytest.raises(mgknn.ClusterError, match=r"lacks .*_track_retire_worker.* pip install"):
            mgknn.Index.build([[0]], client=way_in)
    assert dask_finding().label == "FAIL"
    assert mgknn.Index.build([[0]], device="cpu").search([[2]], 1)[0] == [[2]]
