import pytest

from tests.live.model import shrink_segments
from tests.support import Place


@pytest.fixture(params=[0, 2], ids=["in-process", "2-workers"])
def where_it_runs(request, device, shared_cluster):
    return Place(device, shared_cluster(request.param) if request.param else None)


@pytest.fixture
def small_segments(where_it_runs):
    """A few rows then make a large segment."""
    client, before = where_it_runs.client, shrink_segments(200)
    if client:
        client.run(shrink_segments, 200)
    yield
    shrink_segments(before)
    if client:
        client.run(shrink_segments, before)
