"""The progress bar shows for long calls that someone is watching, and for no others."""

import io
import re
import sys
from types import SimpleNamespace

import dask
import numpy as np
import pytest

import mgknn
from mgknn import progress
from tests.support import chunked

X = np.random.default_rng(0).normal(size=(1500, 3))


class Terminal(io.StringIO):
    def isatty(self):
        return True


def shown(monkeypatch, call, stream=Terminal, delay=0):
    with monkeypatch.context() as patch:
        patch.setattr(progress, "DELAY", delay)
        patch.setattr(progress, "_REFRESH", 0)
        patch.setattr(sys, "stderr", stream())
        call()
        return sys.stderr.getvalue()


def test_long_calls_show_a_bar(either, monkeypatch):
    assert "mgknn fit" in shown(monkeypatch, lambda: either.index(chunked(X, (700, 800))))
    index = either.index(X)
    for queries in X, None:
        assert "mgknn search" in shown(monkeypatch, lambda q=queries: index.search(q, 2))


def test_the_bar_advances_across_batches_and_is_cleared(monkeypatch):
    monkeypatch.setattr("mgknn.index.radius.BATCH", 600)
    index = mgknn.Index.build(X, device="cpu")
    text = shown(monkeypatch, lambda: index.radius_search(X, 0.1))
    shares = [int(share) for share in re.findall(r"(\d+)%", text)]
    assert shares == sorted(shares)
    assert {0, 40, 80} <= set(shares)
    assert text.endswith("\r")


@pytest.fixture
def fit():
    return lambda: mgknn.Index.build(X, device="cpu")


def test_no_bar(monkeypatch, fit):
    assert not shown(monkeypatch, fit, delay=3600)
    assert not shown(monkeypatch, fit, io.StringIO)
    assert not shown(monkeypatch, fit().search(chunked(X, (1500,)))[0].compute)
    with dask.config.set({"mgknn.progress": False}):
        assert not shown(monkeypatch, fit)
    monkeypatch.setattr("distributed.get_worker", object)
    assert not shown(monkeypatch, fit)


def test_a_notebook_is_no_terminal_but_gets_a_bar(monkeypatch, fit):
    shell = SimpleNamespace(kernel=None)
    monkeypatch.setitem(sys.modules, "IPython", SimpleNamespace(get_ipython=lambda: shell))
    assert "mgknn fit" in shown(monkeypatch, fit, io.StringIO)
