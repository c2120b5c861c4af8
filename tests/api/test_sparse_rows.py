"""Sparse rows through the public interface: inputs, clusters, writes, files and estimators."""

import io
import json
import pickle
from concurrent.futures import ThreadPoolExecutor

import dask
import dask.array as da
import numpy as np
import pytest
import sklearn.neighbors
from click.testing import CliRunner
from scipy import sparse
from sklearn.utils import get_tags

import mgknn
from mgknn.cli import main
from mgknn.index import request
from mgknn.live import policy
from mgknn.storage import contents, records
from mgknn.storage.shardfiles import Blob
from tests import oracle
from tests.datasets import sparse_rows
from tests.support import Place

X, Q = sparse_rows("signed", 200, 12)
ROWS, QUERIES = sparse.csr_array(X), sparse.csr_array(Q)
CPU = Place("cpu")


@pytest.fixture(params=[0, 2], ids=["in-process", "2-workers"])
def either(request, shared_cluster):
    return Place("cpu", shared_cluster(2) if request.param else None)


def lazy(matrix, chunks):
    return da.from_array(sparse.csr_matrix(matrix), chunks, asarray=False)


def untidy(matrix):
    """Each value in two halves, after a zero, and each row's columns descending."""
    flipped = sparse.csr_array(matrix[:, ::-1])
    values = (flipped.data[:, None] * [0, 0.5, 0.5]).ravel()
    columns = (matrix.shape[1] - 1 - flipped.indices).repeat(3)
    return sparse.csr_array((values, columns, 3 * flipped.indptr), matrix.shape)


@pytest.mark.filterwarnings("ignore::scipy.sparse.SparseEfficiencyWarning")
def test_every_format_gives_the_same_bits_and_is_left_as_it_was():
    expected = CPU.index(ROWS).search(QUERIES, 5)
    oracle.assert_exact(X, Q, 5, expected)
    formats = "csr", "csc", "coo", "lil", "dok", "bsr", "dia"
    makers = [getattr(sparse, f"{f}_{kind}") for f in formats for kind in ("array", "matrix")]
    for make in *makers, untidy, lambda a: untidy(a).tocoo(), lambda a: untidy(a.T).T:
        rows, queries = make(X), make(Q)
        before = pickle.dumps((rows, queries))
        oracle.assert_identical(CPU.index(rows).search(queries, 5), expected)
        assert pickle.dumps((rows, queries)) == before


def test_the_index_keeps_its_own_copy():
    index = CPU.index(rows := ROWS.copy())
    rows.data[:], rows.indices[:] = 1, 0
    oracle.assert_exact(X, Q, 5, index.search(Q, 5))
    assert index.get([0])["vector"][0]["values"].as_py() == X[0][X[0] != 0].tolist()


def test_sparse_queries_search_dense_rows_in_batches(either, monkeypatch):
    monkeypatch.setattr(request, "DENSE_BYTES", 5 * Q[0].nbytes)
    index, reach = either.index(X, "cosine"), np.linspace(0, 1, len(Q))
    oracle.assert_identical(index.search(QUERIES, 5), index.search(Q, 5))
    oracle.assert_same_lists(index.radius_search(QUERIES, reach), index.radius_search(Q, reach))


def test_what_cannot_be_searched_is_refused(either):
    for rows in ROWS, lazy(X, (70, -1)):
        with pytest.raises(ValueError, match=r"Sparse data .* metric 'chebyshev'"):
            either.index(rows, "chebyshev")
    for metric in "chebyshev", "nan_euclidean":
        with pytest.raises(ValueError, match=f"Sparse data .* metric '{metric}'"):
            either.index(X, metric).search(QUERIES)
    with pytest.raises(ValueError, match="metric 'hamming'"):
        mgknn.Index.create(3, "hamming", sparse=True, **either.options)
    for model in mgknn.KNNImputer(), mgknn.KNNImputer(missing_values=-1):
        with pytest.raises((TypeError, ValueError), match="Sparse data"):
            model.fit(ROWS)
    index, broken = either.index(ROWS), ROWS.copy()
    broken.indices[-1] = X.shape[1]
    for bad, cause in [
        (broken, "not a valid sparse matrix"),
        (sparse.coo_array(X[0]), "Expected 2D"),
        (ROWS * 1j, "Complex"),
        (ROWS[:0], "no rows"),
        (sparse.csr_array((1, 2**31)), "can have 2147483647 columns"),
        (sparse.coo_array(([1e308] * 2, ([2, 2], [4, 4])), X.shape), "infinity .* row 2, column 4"),
    ]:
        for call in either.index, index.search, index.upsert:
            if bad.shape[0] or call != index.upsert:
                with pytest.raises(ValueError, match=f"{cause}|has 2147483648 features"):
                    call(bad)
    with pytest.raises(ValueError, match="NaN, first at row 0, column 0"):
        index.search(Q * np.nan)
    with pytest.raises(ValueError, match="has 89 features"):
        index.search(QUERIES[:, 1:])


def test_a_refusal_names_what_was_asked_for():
    fitted = mgknn.NearestNeighbors(device="cpu").fit(ROWS)
    for parameters, cause in [
        ({"p": 3}, "'minkowski' with p=3 takes only dense"),
        ({"metric": "seuclidean", "metric_params": {"V": np.ones(X.shape[1])}}, "with w or V"),
        ({"metric": "nan_euclidean"}, "'nan_euclidean' takes only dense"),
    ]:
        for rows in ROWS, fitted:
            with pytest.raises(ValueError, match=cause):
                mgknn.NearestNeighbors(**parameters).fit(rows)
    with pytest.raises(TypeError, match=r"list of sparse rows .* scipy.sparse.vstack"):
        fitted.kneighbors([ROWS[[0]], ROWS[[1]]])


@pytest.mark.parametrize("shift", [-1, 2**20])
def test_indices_that_were_moved_out_of_the_matrix_are_refused(shift):
    def moved(form, name):
        getattr(matrix := ROWS.asformat(form).copy(), name)[:] += shift
        return matrix

    (lists := ROWS.tolil()).rows[0][0] = shift
    compressed = [moved(form, "indices") for form in ("csr", "csc", "bsr")]
    for bad in *compressed, moved("coo", "row"), moved("coo", "col"), lists:
        with pytest.raises(ValueError, match="not a valid sparse matrix"):
            CPU.index(bad)


@pytest.mark.parametrize(
    ("metric", "rows", "size"),
    [("cosine", ROWS, "1GiB"), ("euclidean", lazy(X, ((150, 0, 1, 49), (50, 40))), "6KiB")],
    ids=["in memory", "lazy"],
)
def test_a_cluster_gives_the_same_bits(shared_cluster, metric, rows, size):
    cluster, local = Place("cpu", shared_cluster(2)), CPU.index(ROWS, metric)
    expected, own = local.search(Q, 7), local.search(None, 3)
    reach, many = expected[0][:, 4], sparse.vstack([ROWS, ROWS, ROWS])
    with dask.config.set({"mgknn.shard-size": size}), cluster.index(rows, metric) as index:
        for queries in QUERIES, Q, lazy(Q, (5, -1)):
            oracle.assert_identical(cluster.get(*index.search(queries, 7)), expected)
        oracle.assert_identical(cluster.get(*index.search(None, 3)), own)
        oracle.assert_identical(index.search(many, 2), local.search(many, 2))
        found = index.radius_search(QUERIES, reach)
        oracle.assert_same_lists(found, local.radius_search(Q, reach))
        found = cluster.get(*index.radius_search(None, 0.5))
        oracle.assert_same_lists(found, local.radius_search(None, 0.5))


def test_small_queries_that_meet_are_joined(shared_cluster):
    expected = CPU.index(ROWS).search(Q, 3)
    with Place("cpu", shared_cluster(2)).index(ROWS) as index, ThreadPoolExecutor(6) as pool:
        found = pool.map(lambda i: index.search(QUERIES[[i]], 3), range(len(Q)))
        oracle.assert_identical(map(np.vstack, zip(*found, strict=True)), expected)


def test_dense_partitions_among_sparse_ones_become_sparse(either):
    def every_other(block, block_id=None):
        return sparse.csr_array(block) if block_id[0] % 2 else block

    mixed = da.from_array(X, (60, -1)).map_blocks(every_other, meta=X[:0])
    oracle.assert_identical(either.index(mixed).search(Q, 5), CPU.index(ROWS).search(Q, 5))


def check_version(index, rows, positions):
    """`rows` are those at all positions, of which only `positions` are left."""
    alone, odd = CPU.index(sparse.csr_array(rows[positions]), "cosine"), positions % 2 == 1
    distances, found = alone.search(Q, 5)
    oracle.assert_exact(rows[positions], Q, 5, (distances, found), "cosine")
    oracle.assert_identical(index.search(QUERIES, 5), (distances, positions[found]))
    distances, found = alone.search(Q, 5, where=odd)
    got = index.search(QUERIES, 5, where=[("odd", "==", True)], return_ids=True)
    oracle.assert_identical(got[:2], (distances, positions[found]))
    np.testing.assert_array_equal(got[2], positions[found] % 150)
    np.testing.assert_array_equal(
        index.search(None, 2)[1][positions], positions[alone.search(None, 2)[1]]
    )
    near = index.radius_search(None, 0.3)[1][positions]
    oracle.assert_same_lists([near], [[positions[a] for a in alone.radius_search(None, 0.3)[1]]])
    for row in index.get([9, 3, 140]).to_pylist():
        (columns,) = np.nonzero(vector := rows[row["position"]])
        assert row["vector"] == {"indices": columns.tolist(), "values": vector[columns].tolist()}


@pytest.mark.parametrize(("workers", "durable"), [(0, False), (0, True), (2, True)])
def test_writes_saves_and_pickles(shared_cluster, workers, durable, tmp_path, monkeypatch):
    either = Place("cpu", shared_cluster(workers) if workers else None)

    def columns(start, stop):
        positions = np.arange(start, stop)
        return {"ids": positions % 150, "attributes": {"odd": positions % 2 == 1}}

    monkeypatch.setattr(contents, "STEP_BYTES", 4096)
    if durable:
        options = {"dtype": "float64", "sparse": True, "path": tmp_path / "log"}
        index = mgknn.Index.create(X.shape[1], "cosine", **options, **either.options)
        assert (index.search(QUERIES, 2)[1] == -1).all()
        index.upsert(ROWS[:100], **columns(0, 100))
    else:
        index = either.index(ROWS[:100], "cosine", **columns(0, 100))
    index.upsert(X[100:130], **columns(100, 130))
    index.upsert(lazy(X[130:170], (25, -1)), **columns(130, 170))
    with monkeypatch.context() as staged:
        staged.setattr(policy, "SMALL_BYTES", 64)
        index.upsert(X[170:], **columns(170, 200))
    assert index.delete([60, 61, 70]) == 3
    left = np.setdiff1d(np.arange(50, 200), [60, 61, 70])
    check_version(index, X, left)
    index.save(tmp_path / "saved")
    copies = [pickle.loads(pickle.dumps(index)), mgknn.load(tmp_path / "saved", device="cpu")]
    if durable:
        copies.append(mgknn.load(tmp_path / "log", **either.options))
    index.compact()
    for each in index, *copies:
        with each:
            check_version(each, X, left)


def test_writes_take_the_form_and_the_type_of_the_index():
    dense = CPU.index(X[:100])
    dense.upsert(ROWS[100:])
    oracle.assert_identical(dense.search(Q, 5), CPU.index(X).search(Q, 5))
    halves = mgknn.Index.create(3, dtype="float16", sparse=True, device="cpu")
    halves.upsert(sparse.csr_array([[1e-30, 0, 0.1]]))
    assert halves.get([0])["vector"][0]["indices"].as_py() == [2]
    assert halves.search([[0, 0, 0]], 1)[0] == np.float16(0.1)
    with pytest.raises(ValueError, match=r"cannot hold 0\.5, at row 1, column 2"):
        CPU.index(sparse.eye_array(3, dtype="int8")).upsert([[1, 0, 0], [0, 0, 0.5]])


def test_only_a_sparse_folder_needs_the_newer_format(tmp_path, monkeypatch):
    CPU.index(ROWS).save(tmp_path / "sparse")
    CPU.index(X).save(tmp_path / "dense")
    monkeypatch.setattr(records, "SPARSE_VERSION", 2)
    assert mgknn.load(tmp_path / "dense", device="cpu").count() == len(X)
    with pytest.raises(ValueError, match=r"format version 3, .* Upgrade"):
        mgknn.load(tmp_path / "sparse")


def test_a_file_of_sparse_rows_is_as_documented_and_is_checked(tmp_path):
    CPU.index(ROWS).save(tmp_path)
    body = json.loads((tmp_path / "manifest.json").read_text())
    entry = body["shards"][0]["files"]["rows"]
    with (path := tmp_path / entry["path"]).open("rb") as file:
        offsets, columns, values = (np.load(file) for _ in range(3))
    np.testing.assert_array_equal(
        sparse.csr_array((values, columns, offsets), X.shape).toarray(), X
    )
    for arrays in [
        (offsets, columns + 9, values),
        (offsets, columns[::-1], values),
        (offsets[[0, 2, 1, *range(3, 201)]], columns, values),
        (offsets, columns, values[1:]),
        (offsets, columns, values * np.inf),
    ]:
        buffer = io.BytesIO()
        for array in arrays:
            np.save(buffer, array)
        path.write_bytes(buffer.getvalue())
        entry |= records.blob_entry(Blob.of(entry["path"], buffer.getvalue()))
        del body["sha256"]
        (tmp_path / "manifest.json").write_bytes(text := records.sealed(body))
        body["sha256"] = json.loads(text)["sha256"]
        with pytest.raises(ValueError, match=r"rows\.csr cannot be used"):
            mgknn.load(tmp_path)


def test_the_command_searches_and_changes_a_sparse_index(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    CPU.index(ROWS[:150]).save("index")
    np.save("more.npy", X[150:])
    np.save("queries.npy", Q)
    for line in "upsert more.npy index", "search index queries.npy -o found.npz -k 5 --device cpu":
        result = CliRunner().invoke(main, line)
        assert result.exit_code == 0, result.output
    with np.load("found.npz") as found:
        oracle.assert_exact(X, Q, 5, (found["distances"], found["positions"]))


def test_estimators_agree_with_scikit_learn(either, tmp_path):
    rng = np.random.default_rng(0)
    rows, queries = (
        sparse.random_array((n, 30), density=0.4, random_state=rng).tocsr() for n in (90, 9)
    )
    y, fitted = np.arange(90.0) % 3, lazy(rows, (40, -1))
    for name, parameters, method in [
        ("KNeighborsClassifier", {"metric": "cosine", "weights": "distance"}, "predict_proba"),
        ("RadiusNeighborsRegressor", {"radius": 9, "p": 1}, "predict"),
        ("LocalOutlierFactor", {"novelty": True}, "score_samples"),
    ]:
        expected = getattr(getattr(sklearn.neighbors, name)(**parameters).fit(rows, y), method)(
            queries
        )
        model = getattr(mgknn, name)(**parameters, **either.options).fit(fitted, y)
        model.save(tmp_path / name)
        for each in (
            model,
            pickle.loads(pickle.dumps(model)),
            mgknn.load(tmp_path / name, **either.options),
        ):
            np.testing.assert_allclose(getattr(each, method)(queries), expected, rtol=1e-9)
    refitted = mgknn.NearestNeighbors(**either.options).fit(model)
    graph = sklearn.neighbors.kneighbors_graph(rows, 5).toarray()
    np.testing.assert_array_equal(either.get(refitted.kneighbors_graph())[0].toarray(), graph)
    np.testing.assert_array_equal(
        mgknn.kneighbors_graph(rows, 5, **either.options).toarray(), graph
    )


def test_the_sparse_tag_follows_the_metric():
    taking = [{}, {"p": 1}, {"metric": "cosine"}, {"metric": "precomputed"}]
    others = [{"p": 3}, {"metric": "hamming"}, {"metric": max}, {"metric_params": {"w": [1]}}]
    tags = [get_tags(mgknn.NearestNeighbors(**each)).input_tags.sparse for each in taking + others]
    assert tags == [True] * 4 + [False] * 4
