"""The examples in the manual and in the docstrings."""

import doctest
import importlib
from pathlib import Path

import pytest

import mgknn

DOCS = Path(__file__).parents[2] / "docs"
MODULES = ["classifier", "graphs", "nearest", "regressor", "transformers"]


@pytest.mark.parametrize("page", ["api.md", "from-sklearn.md", "from-cuml.md"])
def test_pages(page, shared_cluster):
    with shared_cluster(2).as_current():
        names = {"client": shared_cluster(2)}
        result = doctest.testfile(str(DOCS / page), False, globs=names, encoding="utf-8")
    assert result.attempted
    assert not result.failed


@pytest.mark.parametrize(
    "name", ["index.index", "compat.cuml", *(f"estimators.{m}" for m in MODULES)]
)
def test_docstrings(name):
    result = doctest.testmod(importlib.import_module(f"mgknn.{name}"))
    assert result.attempted
    assert not result.failed


def test_the_reference_has_every_public_name():
    text = (DOCS / "api.md").read_text(encoding="utf-8")
    assert [name for name in mgknn.__all__ if f"`{name}" not in text] == []
    status = mgknn.Index.build([[0]], device="cpu").status()
    assert [entry for entry in status if f"`{entry}`" not in text] == []
