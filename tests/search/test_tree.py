"""Few columns on the CPU, where a k-d tree finds the candidates."""

import numpy as np
import pytest

import mgknn
from mgknn.search.cpu import tree
from tests.datasets import HARD, gaussian, rows_and_queries
from tests.oracle import assert_identical


def answered(index):
    return index.status()["workers"]["this process"]["answered"]


@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean", "manhattan", "chebyshev"])
@pytest.mark.parametrize("maker", HARD)
def test_the_same_bits_as_without_it(monkeypatch, maker, metric):
    X, Q = rows_and_queries(maker, 0, tree.LEAST_ROWS, 3)
    found = mgknn.Index.build(X, metric, device="cpu").search(Q, 6)
    monkeypatch.setattr(tree, "WIDEST", 0)
    assert_identical(found, mgknn.Index.build(X, metric, device="cpu").search(Q, 6))


def test_only_mass_ties_and_extreme_queries_go_past_it():
    lattice = np.indices((20, 20, 20)).reshape(3, -1).T + 100.0
    ring = np.exp(2j * np.pi * np.arange(200) / 200)
    around = np.column_stack([ring.real, ring.imag, np.full(200, 500)])
    X = np.vstack([gaussian(np.random.default_rng(0), 100, 3), lattice, np.full((200, 3), -50.0)])
    X = np.vstack([X, around])
    index = mgknn.Index.build(X, device="cpu")
    positions = index.search(np.vstack([X[[0, 4310, 8299]], np.full(3, 1e200)]), 2)[1]
    assert positions[1:].tolist() == [[4310, 3910], [8100, 8101], [0, 1]]
    assert answered(index)["tree"] == 3
    index.search([[0, 0, 500]], 2)
    assert answered(index)["tree"] == 3
