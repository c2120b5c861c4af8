import dask.config
import pytest

from mgknn.cluster.worker import executor
from tests.faults import injection
from tests.faults.problem import Problem
from tests.support import plain_cluster


@pytest.fixture(autouse=True)
def short_timeouts():
    with dask.config.set({"mgknn.stall-timeout": "2s", "mgknn.kill-limit": 1000}):
        yield


@pytest.fixture(scope="module")
def three_workers():
    with plain_cluster(3) as client:
        yield client


def _disarm():
    executor.hooks.clear()


@pytest.fixture
def client(three_workers):
    """Three workers, all of which are back and disarmed by the next test."""
    yield three_workers
    injection.wait_for_replacements(three_workers)
    three_workers.run(_disarm)


@pytest.fixture
def problem(device):
    problem = Problem(device)
    yield problem
    problem.close()


@pytest.fixture
def trap(tmp_path):
    return lambda client, *rest, **options: injection.Trap(client, tmp_path, *rest, **options)
