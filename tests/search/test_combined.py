"""Several searchers made into one."""

import numpy as np
import pytest

from mgknn.arrays import to_host
from mgknn.search import devices, engine
from mgknn.search.block import Block, Chain
from mgknn.search.metrics import Metric
from mgknn.search.monitor import Monitor
from mgknn.search.query_types import Nearest
from tests.datasets import HARD, gaussian, rows_and_queries
from tests.oracle import assert_exact, assert_identical

X, Q = rows_and_queries(gaussian, 0, 1000, 24)
PARTS = np.split(np.arange(len(X)), [1, 400, 401])


@pytest.mark.parametrize(
    "rows", [0, 400, 999, slice(None), slice(0, 1), slice(399, 402), slice(9, 9)]
)
def test_a_chain_reads_as_the_whole(rows):
    np.testing.assert_array_equal(Chain([X[part] for part in PARTS])[rows], X[rows])


def test_they_answer_as_one_wherever_the_rows_are(device):
    place = Metric("euclidean"), devices.select(device), Monitor()
    blocks = (Block(X[part], {"y": part}) for part in PARTS)
    whole = engine.combine_searchers(
        [engine.open_searcher(b, *place, copy=False) for b in blocks], *place
    )
    # On a GPU: as combined, then streaming from the host's pieces, and then back from there.
    for evicted_at in [None, np.inf, -np.inf][: 3 if device == "gpu" else 1]:
        if evicted_at:
            whole._resident, whole._evicted_at = None, evicted_at
        found = whole.search(Q, 5, Monitor()).map(to_host)
        assert_exact(X, Q, 5, (found.keys, found.positions))
        np.testing.assert_array_equal(found.payload["y"], found.positions)
        assert (whole.rows_on_gpu is None) == (device == "cpu" or evicted_at == np.inf)


@pytest.mark.parametrize("name", ["euclidean", "cosine", "inner_product", "manhattan", "hamming"])
@pytest.mark.parametrize("kind", HARD)
@pytest.mark.usefixtures("tiles")
def test_each_block_starts_from_the_best_of_those_before(device, name, kind):
    rows, queries = rows_and_queries(kind, 1, 300, 12, 9)
    place = Metric(name), devices.select(device), Monitor()

    def search(starts, k):
        blocks = map(Block, np.split(rows, starts[1:]))
        searchers = [engine.open_searcher(block, *place, copy=False) for block in blocks]
        by_start = dict(zip(starts, searchers, strict=True))
        return engine.search_all(Nearest(k), by_start, queries, Monitor()).map(to_host).arrays

    for k in 1, 7:
        assert_identical(search([0, 3, 100, 101, 200], k), search([0], k))
