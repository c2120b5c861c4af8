"""The examples in the manual and in the docstrings."""

import doctest
import inspect
import re
from pathlib import Path

import pandas as pd
import pytest

import mgknn
from mgknn.compat import cuml

DOCS = Path(__file__).parents[2] / "docs"
MODULES = mgknn, cuml
NAMES = {f"{m.__name__}.{name}": getattr(m, name) for m in MODULES for name in m.__all__}
#: Each method once, however many classes inherit it. scikit-learn documents its own.
METHODS = {
    f"{method.__module__}.{method.__qualname__}": method
    for kind in filter(inspect.isclass, NAMES.values())
    for name, method in inspect.getmembers(kind, inspect.isroutine)
    if not name.startswith("_") and (getattr(method, "__module__", "") or "").startswith("mgknn")
}
PUBLIC = NAMES | METHODS


@pytest.mark.parametrize("page", ["api.md", "writes.md", "from-sklearn.md", "from-cuml.md"])
def test_pages(page, shared_cluster):
    with shared_cluster(2).as_current():
        names = {"client": shared_cluster(2)}
        result = doctest.testfile(str(DOCS / page), False, globs=names, encoding="utf-8")
    assert result.attempted
    assert not result.failed


def section(text, title):
    """The names that a numpydoc section lists, or None if there is no such section."""
    found = re.search(rf"^{title}\n-+\n(.*?)(?=^[\w ]+\n-+$|\Z)", text, re.MULTILINE | re.DOTALL)
    heads = found and re.findall(r"^\w[\w, ]*?(?= :|$)", found[1], re.MULTILINE)
    return heads and {name for head in heads for name in head.split(", ")}


def parameters(public):
    if public is mgknn.Index or (inspect.isclass(public) and issubclass(public, Exception)):
        return set()
    names = set(inspect.signature(public).parameters) - {"self"}
    passed_on = parameters(cuml.NearestNeighbors) if "parameters" in names else set()
    return names - {"parameters"} | passed_on


@pytest.mark.parametrize("name", PUBLIC)
def test_a_docstring_is_a_whole_page(name):
    text = inspect.getdoc(public := PUBLIC[name])
    assert (section(text, "Parameters") or set()) == parameters(public)
    assert not re.search(r"^ *\{[\w, ]+\}$", text, re.MULTILINE), "it lacks @filled"
    assert ">>> " in text.partition("Examples\n--------\n")[2]
    if not inspect.isclass(public) and inspect.signature(public).return_annotation != "None":
        assert section(text, "Returns") is not None


@pytest.mark.parametrize("name", [name for name in NAMES if hasattr(NAMES[name], "fit")])
def test_fitted_attributes_are_documented(name):
    kind, X = NAMES[name], pd.DataFrame({"x": range(20)})
    model = kind(device="cpu")
    before = set(dir(model)) - {"classes_"}
    model.fit(X, [0, 1] * 10) if "y" in parameters(kind.fit) else model.fit(X)
    fitted = {attribute for attribute in set(dir(model)) - before if attribute[0] != "_"}
    assert section(inspect.getdoc(kind), "Attributes") == fitted


@pytest.mark.parametrize("name", ["mgknn", *PUBLIC])
def test_examples(name, shared_cluster):
    """One that needs a cluster skips the line that starts it, and gets the shared one."""
    text = inspect.getdoc(PUBLIC.get(name, mgknn))
    names = {"client": shared_cluster(2)} if "client" in text.partition(">>> ")[2] else {}
    examples = doctest.DocTestParser().get_doctest(text, names, name, None, 0)
    assert not doctest.DocTestRunner().run(examples).failed


def test_the_reference_has_every_public_name():
    text = (DOCS / "api.md").read_text(encoding="utf-8")
    assert [name for name in mgknn.__all__ if f"`{name}" not in text] == []
    status = mgknn.Index.build([[0]], device="cpu").status()
    assert [entry for entry in status if f"`{entry}`" not in text] == []
