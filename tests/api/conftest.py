import pytest

from tests.support import Place


@pytest.fixture(params=[0, 2], ids=["in-process", "2-workers"])
def either(request, device, shared_cluster):
    """`place`, for tests in which the number of workers cannot matter."""
    return Place(device, shared_cluster(request.param) if request.param else None)
