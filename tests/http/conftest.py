import itertools

import pytest

from tests.http.serving import in_thread

_numbers = itertools.count()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("service") / "collections"


@pytest.fixture(scope="module")
def site(folder):
    with in_thread(folder) as site:
        yield site


@pytest.fixture
def name():
    return f"c{next(_numbers)}"


@pytest.fixture
def points(site, name):
    """A collection with the points 0, 1 and 2 along a line."""
    points = site.create(name)
    assert points.put(range(3), [[0, 0], [1, 0], [2, 0]], [{"n": n} for n in range(3)]).result
    return points
