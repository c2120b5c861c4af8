import gc
import multiprocessing
import os
from contextlib import closing
from multiprocessing import forkserver, resource_tracker

import dask.config
import psutil
import pytest
from distributed import default_client
from distributed.utils import get_mp_context
from hypothesis import HealthCheck, settings

from mgknn.cluster.client import retry
from mgknn.search import devices, driver
from mgknn.search.cpu import nearest, tree
from mgknn.search.cpu import searcher as cpu_searcher
from mgknn.search.gpu import choice, clusters, schedule
from tests import transports
from tests.support import PATIENCE, QUIET, Place, SharedClusters, wait_until

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

PRELOADED = [
    "dask.dataframe",
    "distributed.http.scheduler.prometheus",
    "distributed.http.worker.prometheus",
    "mgknn.cluster.worker.agent",
    "mgknn.compat.cuml",
    "mgknn.search.cpu.searcher",
    "sklearn.neighbors",
    "tests.conftest",
]
#: Idle threads of OpenBLAS and OpenMP otherwise spin, on cores that other tests could use.
NO_SPINNING = {"OPENBLAS_THREAD_TIMEOUT": "4", "OMP_WAIT_POLICY": "passive"}
#: `make test` hands out whole files in this order, and then the rest. Those that wait for short
#: timeouts run together, while the cores are not crowded; then come the longest of the others.
FIRST = [
    "tests/faults/test_worker_faults.py",
    "tests/faults/",
    "tests/exchange/",
    "tests/service/test_faults.py",
    "tests/service/test_notebooks.py",
    "tests/search/test_kernels.py",
    "tests/search/test_exactness.py",
    "tests/service/",
    "tests/cluster/test_launch.py",
    "tests/cluster/test_groups.py",
    "tests/api/",
    "tests/live/",
    "tests/http/",
]


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="fail, not skip, if there is no GPU")
    parser.addoption("--transport", choices=transports.NAMES, help="for clusters; by default tcp")


def pytest_configure(config):
    for variable, value in NO_SPINNING.items():
        os.environ.setdefault(variable, value)
    transports.raise_loopback()
    if name := config.getoption("--transport"):
        os.environ[transports.VARIABLE] = name
    if problem := transports.obstacle(transports.default()):
        raise pytest.UsageError(f"--transport {name}: {problem}")


def pytest_sessionstart():
    """Importing is most of what a small cluster costs, so its workers are forked from a process
    that has done it. The scripts and deployments that tests start spawn theirs, as usual."""
    dask.config.set(QUIET)
    if not driver.gpu_count() and "forkserver" in multiprocessing.get_all_start_methods():
        dask.config.set({"distributed.worker.multiprocessing-method": "forkserver"})
        ucx = ["distributed_ucxx", "ucxx"] * (transports.default() == "ucx")
        get_mp_context().set_forkserver_preload([*PRELOADED, *ucx, "tests.cluster.before_forking"])


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    def turn(item):
        return next((i for i, part in enumerate(FIRST) if item.nodeid.startswith(part)), len(FIRST))

    if hasattr(config, "workerinput"):
        items.sort(key=turn)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """A full collection holds up the schedulers in this process, so it skips what is imported."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (not driver.gpu_count() or devices.gpu_problem()):
        (pytest.fail if item.config.getoption("--gpu") else pytest.skip)("no usable GPU")


@pytest.fixture(scope="session", autouse=True)
def no_process_left_behind():
    yield
    gc.collect()
    helpers = {resource_tracker._resource_tracker._pid, forkserver._forkserver._forkserver_pid}
    wait_until(lambda: {child.pid for child in psutil.Process().children(True)} <= helpers, 20)


@pytest.fixture(autouse=True)
def no_default_client_left_behind():
    """Later tests would send their Dask collections to it."""
    yield
    with pytest.raises(ValueError, match="No clients found"):
        default_client()


@pytest.fixture(scope="session")
def _shared_clusters(no_process_left_behind):
    # Each cluster restores these as it closes, and they do not close in order.
    usual = transports.settings(transports.default())
    with dask.config.set(usual), closing(SharedClusters()) as clusters:
        yield clusters


@pytest.fixture(scope="module", autouse=True)
def _no_idle_cluster(_shared_clusters):
    yield
    _shared_clusters.close_unused()


@pytest.fixture(scope="session")
def shared_cluster(_shared_clusters):
    """``shared_cluster(n)`` is a client of n workers, for tests that do them no harm."""
    return _shared_clusters.get


@pytest.fixture
def patient(monkeypatch):
    """Where no worker dies, a slow connection on a busy machine should not show as a retry."""
    monkeypatch.setattr(retry, "FIRST_CONNECT", PATIENCE)


@pytest.fixture(autouse=True)
def patient_on_harmless_clusters(request):
    if {"shared_cluster", "setting"} & set(request.fixturenames):
        request.getfixturevalue("patient")


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(params=[0, 1, 2, 3], ids=["in-process", "1-worker", "2-workers", "3-workers"])
def place(request, device, shared_cluster):
    return Place(device, shared_cluster(request.param) if request.param else None)


@pytest.fixture
def here(device):
    return Place(device)


@pytest.fixture(params=["tuned", "tiny"])
def tiles(request, monkeypatch):
    """With tiny steps, small inputs cross every boundary and overflow every list."""
    if request.param == "tiny":
        monkeypatch.setattr(cpu_searcher, "BATCH", 7)
        monkeypatch.setattr(cpu_searcher, "BLOCK", 50)
        monkeypatch.setattr(nearest, "SPARE", 8)
        monkeypatch.setattr(schedule, "FIRST_ROWS", 1)
        monkeypatch.setattr(schedule, "GROWTH", 2)
        monkeypatch.setattr(schedule, "LEAST_CAPACITY", 256)
        monkeypatch.setattr(schedule, "DUPLICATES", 8)
        monkeypatch.setattr(schedule, "FEW", 1)
        monkeypatch.setattr(schedule, "GUESS_FROM", 1)
        monkeypatch.setattr(choice, "LEAST_ROWS", 1)
        monkeypatch.setattr(choice, "NARROW", 16)
        monkeypatch.setattr(clusters, "LEAST_ROWS", 1)
        monkeypatch.setattr(tree, "LEAST_ROWS", 1)
