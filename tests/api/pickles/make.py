"""Writes the pickles of one state version, with the answers that their objects gave.

    PYTHONPATH=<checkout> python tests/api/pickles/make.py <folder>

version-0 was made by commit 32227f2, whose state had no version. Never make a folder again: when
the state changes, add one.
"""

import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

import dask.array as da
import joblib
import numpy as np
import pandas as pd
from scipy.sparse import csr_array
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import mgknn
from mgknn.compat import cuml

X = np.array([[0, 0], [1, 3], [4, 1], [9, 9], [7, 2], [3, 8]], np.float32)
Q, LABELS, VALUES = X[:3] + 0.25, np.array([*"abbcba"]), np.arange(12.0).reshape(6, 2)
FRAME = pd.DataFrame(X, columns=["u", "v"])
METHODS = "kneighbors", "radius_neighbors", "predict", "predict_proba", "transform"


def plain(value):
    """As nested lists, with the name of each container and type."""
    if isinstance(value, da.Array):
        return "lazy", plain(value.compute(scheduler="sync"))
    if isinstance(value, tuple | list):
        return [plain(item) for item in value]
    if isinstance(value, pd.DataFrame | pd.Series):
        return type(value).__name__, plain(value.to_numpy())
    if hasattr(value, "toarray"):
        return "sparse", plain(value.toarray())
    if isinstance(value, float) and np.isinf(value):
        return str(value)
    if isinstance(value, np.ndarray | np.generic):
        return str(value.dtype), plain(value.tolist())
    return value


def answers(name, model):
    """What the object says. A ValueError, as from one that is closed, is an answer too."""
    queries = pd.DataFrame(Q, columns=FRAME.columns) if "frame" in name else Q
    calls = {m: lambda m=m: getattr(model, m)(queries) for m in METHODS if hasattr(model, m)}
    if hasattr(model, "kneighbors"):
        calls["itself"] = model.kneighbors
    if isinstance(model, mgknn.Index):
        calls["search"] = lambda: model.search(queries, 3, return_ids="ids" in name)
        if "written to" in name:
            calls["filtered"] = lambda: model.search(queries, 2, where=[("tags", "==", 1)])[1]
            calls["version"] = lambda: model.version
        calls["itself"] = lambda: model.search(None, 2)
        calls["radius"] = lambda: model.radius_search(queries, 4)
        calls["renamed"] = lambda: model.search(FRAME.rename(columns={"u": "w"}), 1)
    said = {"class": type(model).__name__}
    for attribute in "n_neighbors", "metric", "classes_", "feature_names_in_", "outlier_label_":
        said[attribute] = plain(getattr(model, attribute, None))
    for method, call in calls.items():
        try:
            said[method] = plain(call())
        except ValueError:
            said[method] = "refused"
    return said


def with_ids(ids):
    with tempfile.TemporaryDirectory() as folder:
        FRAME.assign(sku=ids).to_parquet(f"{folder}/rows.parquet")
        build = ["build", f"{folder}/rows.parquet", f"{folder}/index", "--id-column", "sku"]
        subprocess.run([sys.executable, "-m", "mgknn", *build], check=True, cwd=folder)
        return mgknn.load(f"{folder}/index")


def written_to(index):
    index.upsert(X[:2] + 1, ["b", "new"], {"tags": [[1], None]})
    index.delete(["c"])
    return index


def closed(model):
    model.close()
    return model


def models(client):
    weighted = {"p": 3, "metric_params": {"w": np.array([1, 0.5])}, "n_neighbors": 2}
    yield "index", mgknn.Index.build(X)
    yield "index, minkowski", mgknn.Index.build(X.astype(np.int8), p=3, timeout=60)
    yield "index, weighted", mgknn.NearestNeighbors(**weighted).fit(X).index_
    yield "index, frame", mgknn.Index.build(FRAME, "inner_product")
    yield "index, text ids", with_ids(["a", "bé", "", "dddd", "e", "f"])
    yield "index, integer ids", with_ids(np.arange(6, dtype=np.uint64) + 2**63)
    yield "index, cluster", (index := mgknn.Index.build(X, "cosine", client=client))
    yield "index, dask", mgknn.Index.build(da.from_array(X, (4, 2)), client=client)
    columns = {"ids": [*"abcdef"], "attributes": {"price": VALUES[:, 0]}}
    yield "index, ids, written to", written_to(mgknn.Index.build(X, **columns))
    yield "index, ids, written to, cluster", written_to(mgknn.Index.create(2, client=client))
    yield "index, created", mgknn.Index.create(2)
    yield "index, sparse, ids, written to", written_to(mgknn.Index.build(csr_array(X), **columns))
    yield "index, sparse, created", mgknn.Index.create(2, sparse=True)
    yield "classifier, sparse", mgknn.KNeighborsClassifier(3).fit(csr_array(X), LABELS)
    yield "index, closed", closed(mgknn.Index.build(X))
    yield "index, closed on a cluster", closed(mgknn.Index.build(X, client=client))
    index.publish("index")
    yield "index, attached", mgknn.attach("index", client=client)
    knn = mgknn.KNeighborsClassifier(3, client=client).fit(FRAME, LABELS)
    yield "classifier, frame, cluster", knn
    knn.publish("knn")
    yield "classifier, frame, attached", mgknn.attach("knn", client=client)
    yield "classifier, closed", closed(mgknn.KNeighborsClassifier(3).fit(X, LABELS))
    yield "pipeline", make_pipeline(StandardScaler(), mgknn.KNeighborsRegressor(2)).fit(X, VALUES)
    for kind, parameters, y in [
        (mgknn.NearestNeighbors, weighted, None),
        (mgknn.KNeighborsClassifier, {"n_neighbors": 3}, VALUES.astype(int) % 3),
        (mgknn.KNeighborsRegressor, {"weights": "distance"}, VALUES),
        (mgknn.KNeighborsTransformer, {"n_neighbors": 2}, None),
        (mgknn.RadiusNeighborsClassifier, {"outlier_label": "most_frequent"}, LABELS),
        (mgknn.RadiusNeighborsRegressor, {"radius": 4}, X[:, 0]),
        (mgknn.RadiusNeighborsTransformer, {"radius": 4, "metric": "l1"}, None),
    ]:
        yield f"{kind.__name__}, unfitted", kind(**parameters)
        yield kind.__name__, kind(**parameters).fit(X, y)
    for kind, y in [
        (cuml.NearestNeighbors, []),
        (cuml.KNeighborsClassifier, [LABELS]),
        (cuml.KNeighborsRegressor, [VALUES]),
    ]:
        yield f"cuml {kind.__name__}, unfitted", kind(n_neighbors=2)
        yield f"cuml {kind.__name__}", kind(n_neighbors=2).fit(X, *y)
    yield "cuml, frame", cuml.NearestNeighbors(n_neighbors=2).fit(FRAME)


if __name__ == "__main__":
    (folder := Path(sys.argv[1])).mkdir()
    with mgknn.local_cluster(1, "cpu") as client:
        made = dict(models(client))
        (folder / "models.pickle").write_bytes(pickle.dumps(made))
        joblib.dump(made, folder / "models.joblib")
        said = {name: answers(name, model) for name, model in made.items()}
        (folder / "answers.txt").write_text(
            "".join(f"{item!r}\n" for item in said.items()), "utf-8"
        )
