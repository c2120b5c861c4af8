"""Pickles of every state version keep loading, and new ones name nothing private."""

import ast
import copy
import inspect
import io
import pickle
from pathlib import Path

import joblib
import pytest

import mgknn
from mgknn.compat import cuml
from mgknn.index import old_pickles, pickling
from tests.api.pickles.make import LABELS, X, answers

FOLDERS = [Path(__file__).parent / f"pickles/version-{v}" for v in range(pickling.VERSION + 1)]
COMPAT = {("mgknn.compat.cuml", name) for name in cuml.__all__}
BY_PUBLIC_NAME = {("mgknn", "__getattr__"), ("copyreg", "_reconstructor"), ("builtins", "object")}


def read(data, stand_ins=()):
    """The object, and every (module, name) that its pickle asks for."""
    asked = set()

    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            asked.add((module, name))
            return type(name, (), {}) if name in stand_ins else super().find_class(module, name)

    return Recorder(io.BytesIO(data)).load(), asked


def about(value):
    """Devices may round the last digits differently."""
    if isinstance(value, dict):
        return {key: about(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(about, value))
    return pytest.approx(value, rel=1e-12, abs=1e-15) if isinstance(value, float) else value


def check(models, folder):
    said = dict(map(ast.literal_eval, (folder / "answers.txt").read_text("utf-8").splitlines()))
    assert models.keys() == said.keys()
    for name, model in models.items():
        assert answers(name, model) == about(said[name]), name


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_kept_pickles_answer_as_they_did(folder):
    check(pickle.loads((folder / "models.pickle").read_bytes()), folder)
    check(joblib.load(folder / "models.joblib"), folder)


def test_old_pickles_need_only_the_names_of_private_classes():
    private = ["Block", "Description", "Ids", "Labels", "Metric", "Values"]
    models, asked = read((FOLDERS[0] / "models.pickle").read_bytes(), private)
    listed = {(module, name) for module, names in old_pickles.NAMES.items() for name in names}
    assert {pair for pair in asked if pair[0].startswith("mgknn")} == listed | COMPAT
    check(models, FOLDERS[0])


def test_new_pickles_name_nothing_private():
    models = pickle.loads((FOLDERS[0] / "models.pickle").read_bytes())
    for data in (FOLDERS[-1] / "models.pickle").read_bytes(), pickle.dumps(models):
        loaded, asked = read(data)
        ours = {pair for pair in asked if not pair[0].startswith(("numpy", "sklearn.p"))}
        assert ours == BY_PUBLIC_NAME | COMPAT
    check(pickle.loads(pickle.dumps(loaded, protocol=2)), FOLDERS[0])
    newest = pickle.loads((FOLDERS[-1] / "models.pickle").read_bytes())
    check(pickle.loads(pickle.dumps(newest, protocol=2)), FOLDERS[-1])


@pytest.mark.parametrize(
    "make", [lambda: mgknn.Index.build(X), mgknn.NearestNeighbors, cuml.NearestNeighbors]
)
def test_a_newer_state_asks_for_an_upgrade(make, monkeypatch):
    with monkeypatch.context() as newer:
        newer.setattr(pickling, "VERSION", pickling.VERSION + 1)
        data = pickle.dumps(make())
    with pytest.raises(ValueError, match=r"state version \d+, .* Upgrade mgknn"):
        pickle.loads(data)


class MyIndex(mgknn.Index):
    pass


class KNeighborsClassifier(mgknn.KNeighborsClassifier):
    """A user's class may have the name of ours."""


@pytest.mark.parametrize(
    "twin", [copy.copy, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))]
)
def test_copies_keep_their_class_and_the_users_attributes(twin):
    models = [kind.build(X) for kind in (mgknn.Index, MyIndex)]
    models += [k(3).fit(X, LABELS) for k in (mgknn.KNeighborsClassifier, KNeighborsClassifier)]
    for model in models:
        model.note = "mine"
        other = twin(model)
        assert (type(other), other.note) == (type(model), "mine")
        assert answers("", other) == answers("", model)


def test_a_copy_of_an_attached_index_follows_nothing(shared_cluster):
    client = shared_cluster(2)
    mgknn.Index.build(X, client=client, device="cpu").publish("copied")
    with mgknn.attach("copied", client=client) as handle:
        copies, said = [copy.copy(handle), copy.deepcopy(handle)], answers("", handle)
    mgknn.unpublish("copied", client=client)
    assert [(type(c), answers("", c)) for c in copies] == [(mgknn.Index, said)] * 2


def test_the_source_of_public_classes_can_be_found():
    for kind in mgknn.Index, mgknn.KNeighborsClassifier:
        assert f"class {kind.__name__}(" in inspect.getsource(kind)
