import dask.config
import pytest

from tests.faults import injection
from tests.faults.problem import Problem
from tests.support import plain_cluster


@pytest.fixture(autouse=True)
def short_timeouts():
    with dask.config.set({"mgknn.stall-timeout": "2s", "mgknn.kill-limit": 1000}):
        yield


@pytest.fixture(autouse=True)
def queries_leave_through_threads():
    with injection.as_if_large():
        yield


@pytest.fixture(scope="module")
def three_workers():
    with plain_cluster(3) as client:
        yield client


@pytest.fixture
def client(three_workers):
    """Three workers, all of which are back and disarmed by the next test."""
    yield three_workers
    injection.restore(three_workers)


@pytest.fixture
def problem(device):
    problem = Problem(device)
    yield problem
    problem.close()


@pytest.fixture
def trap(tmp_path):
    return lambda client, *rest, **options: injection.Trap(client, tmp_path, *rest, **options)
