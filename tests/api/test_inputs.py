"""Data as users have it gives the answer of a clean NumPy array, or an error that says where."""

import decimal
import sys
import uuid

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import mgknn
from tests.oracle import assert_identical
from tests.support import Place, chunked

X = np.random.default_rng(0).integers(100, size=(60, 3)).astype(np.float64)
y = np.arange(60) % 3
FRAME = pd.DataFrame(X, columns=list("abc"), index=np.arange(60)[::-1])
LISTS = pa.array(X.tolist(), pa.list_(pa.float32()))
FIXED = LISTS.cast(pa.list_(pa.float32(), 3))


class OnlyDLPack:
    def __dlpack__(self, **options):
        return X.__dlpack__(**options)

    def __dlpack_device__(self):
        return X.__dlpack_device__()


def in_two_chunks(column):
    return pa.chunked_array([column[:7], column[7:7], column[7:]])


IN_MEMORY = {
    "lists": X.tolist(),
    "tuple of arrays": tuple(X),
    "objects": X.astype(object),
    "big-endian, Fortran order": np.asfortranarray(X.astype(">i4")),
    "strided": X[::-1, ::-1].copy()[::-1, ::-1],
    "DLPack": OnlyDLPack(),
    "frame": FRAME,
    "mixed frame": FRAME.astype({"a": "int8", "b": "float32", "c": object}),
    "nullable": FRAME.astype({"a": "Int64", "b": "Float32", "c": "UInt8"}),
    "Arrow-backed": FRAME.astype({"a": "int32[pyarrow]", "b": "float64[pyarrow]"}),
    "categorical": FRAME.astype("category"),
    "decimals": FRAME.map(decimal.Decimal),
    "table": pa.table(dict(FRAME.items())),
    "table with row labels": pa.Table.from_pandas(FRAME),
    "values of a column of lists": pd.DataFrame({"e": X.tolist()}).to_numpy(),
    "values of Arrow-backed lists": pd.array(FIXED, pd.ArrowDtype(FIXED.type)),
    "batch": pa.record_batch(dict(FRAME.items())),
    "encoded table": pa.table({n: pa.array(c).dictionary_encode() for n, c in FRAME.items()}),
    "series of arrays": pd.Series(list(X)),
    "column of lists": pd.DataFrame({"e": X.tolist()}),
    "array of arrays": pd.Series(list(X)).to_numpy(),
    "Arrow-backed lists": pd.Series(FIXED, dtype=pd.ArrowDtype(FIXED.type)),
    "list table": pa.table({"e": in_two_chunks(LISTS)}),
    "large lists": LISTS.cast(pa.large_list(pa.int16())),
    "fixed-size lists": in_two_chunks(FIXED),
    "tensors": pa.FixedShapeTensorArray.from_numpy_ndarray(X),
}


def expected(place):
    return Place(place.device).index(X).search(X, 4)


@pytest.mark.parametrize("name", IN_MEMORY)
def test_in_memory(here, name):
    data = IN_MEMORY[name]
    model = mgknn.NearestNeighbors(n_neighbors=4, **here.options).fit(data)
    assert_identical(model.kneighbors(data), expected(here))
    assert len(getattr(model, "feature_names_in_", "abc")) == model.n_features_in_ == 3


def test_a_read_only_memory_map(either, tmp_path):
    np.save(tmp_path / "X.npy", X)
    mapped = np.load(tmp_path / "X.npy", mmap_mode="r")
    assert_identical(either.index(mapped).search(mapped, 4), expected(either))


WORDS = np.array(list("xyz"), object)[y]


@pytest.mark.parametrize(
    ("given", "clean"),
    [
        (pd.Series(y, dtype="Int64"), y),
        (pd.Series(y, dtype="int64[pyarrow]"), y),
        (pd.Series(y == 1, dtype="boolean"), y == 1),
        (pd.Series(WORDS, dtype="category"), WORDS),
        (pd.Series(WORDS, dtype="string[pyarrow]"), WORDS),
        (pd.Categorical(WORDS), WORDS),
        (pd.array(y, dtype="Int64"), y),
        (pa.array(WORDS).dictionary_encode(), WORDS),
        (pa.table({"a": y, "b": -y}), np.column_stack([y, -y])),
        (pd.DataFrame({"a": y, "b": -y}, dtype="Int64"), np.column_stack([y, -y])),
        (y.astype(">i8"), y),
        (y.tolist(), y),
    ],
)
def test_labels(given, clean):
    model = mgknn.KNeighborsClassifier(1, device="cpu").fit(X, given)
    np.testing.assert_array_equal(model.predict(X), clean, strict=True)
    assert model.score(X, given) == 1


def test_polars():
    import polars as pl  # Here, so that the GPU tests in this file can run without it.

    labels = pl.Series(WORDS.tolist(), dtype=pl.Categorical)
    frame = pl.from_arrow(pa.Table.from_pandas(FRAME))
    for data in frame, pl.DataFrame({"e": X.tolist()}), pl.Series(X):
        model = mgknn.KNeighborsClassifier(1, device="cpu").fit(data, labels)
        assert_identical(model.kneighbors(data, 4), expected(Place("cpu")))
        assert len(getattr(model, "feature_names_in_", "abc")) == model.n_features_in_ == 3
        np.testing.assert_array_equal(model.predict(data), WORDS, strict=True)
        assert model.score(data, labels) == 1
    with pytest.raises(ValueError, match="'b', must be numeric, but row 0 holds the text"):
        model.fit(frame.with_columns(pl.col("b").cast(str)), labels)


def partitioned(frame, sizes):
    stops = np.cumsum(sizes)
    parts = [
        dask.delayed(frame.iloc[stop - n : stop]) for n, stop in zip(sizes, stops, strict=True)
    ]
    with dask.config.set({"dataframe.convert-string": False}):
        return dd.from_delayed(parts, meta=frame.iloc[:0], verify_meta=False)


@pytest.mark.parametrize(
    "name", ["frame", "nullable", "categorical", "column of lists", "Arrow-backed lists"]
)
def test_dask_frames(either, name):
    lazy = partitioned(IN_MEMORY[name], (0, 25, 0, 35))
    labels = dd.from_pandas(pd.Series(WORDS, dtype="category"), npartitions=3)
    model = mgknn.KNeighborsClassifier(1, **either.options).fit(lazy, labels)
    found = model.kneighbors(lazy, 4)
    assert found[0].npartitions == 4
    assert_identical(either.get(*found), expected(either))
    assert model.score(lazy, labels) == model.score(lazy, WORDS, chunked(y + 1, (60,))) == 1
    assert hasattr(model, "feature_names_in_") == ("lists" not in name)


# Dask 2026.7.1 handles Parquet in a way that pandas 3.1 deprecates.
@pytest.mark.filterwarnings("ignore:The inplace keyword")
@pytest.mark.parametrize("column", [LISTS, FIXED], ids=["list", "fixed-size list"])
def test_embeddings_in_parquet(either, tmp_path, column):
    table = pa.table({"text": WORDS, "embedding": column, "y": y})
    for number, (start, size) in enumerate([(0, 20), (20, 0), (20, 40)]):
        pq.write_table(table.slice(start, size), tmp_path / f"{number}.parquet")
    frame = dd.read_parquet(tmp_path)
    model = mgknn.KNeighborsRegressor(1, **either.options).fit(frame[["embedding"]], frame.y)
    np.testing.assert_array_equal(model.predict(X), y)
    for queries in frame.embedding, frame.embedding.to_dask_array():
        assert_identical(either.get(*model.kneighbors(queries, 4)), expected(either))
    assert model.predict(frame.embedding).npartitions == 3
    with pytest.raises(ValueError, match="Haversine distance only valid in 2 dimensions"):
        either.index(frame.embedding, "haversine")
    with pytest.raises(ValueError, match=r"'embedding', holds an embedding.*only column"):
        either.index(frame[["embedding", "y"]])


def test_persisted_inputs(shared_cluster):
    place = Place("cpu", shared_cluster(2))
    for lazy in dd.from_pandas(FRAME, npartitions=3, sort=False), da.from_array(X, (25, 2)):
        with place.client.as_current():
            held = place.client.persist(lazy)
            assert_identical(place.get(*place.index(held).search(held, 4)), expected(place))


def test_thousands_of_tiny_partitions(either):
    # On a cluster, Dask takes milliseconds over each.
    n = 300 if either.client else 3000
    model = mgknn.KNeighborsRegressor(1, **either.options)
    model.fit(da.arange(n, chunks=1)[:, None], np.arange(n) * 2)
    np.testing.assert_array_equal(model.predict(np.arange(n)[:, None]), np.arange(n) * 2)


def test_a_frame_that_differs_from_run_to_run_keeps_rows_with_their_labels(either):
    def draw(number):
        values = np.random.default_rng(uuid.uuid4().int).normal(size=30 + uuid.uuid4().int % 9)
        return pd.DataFrame({"x": values, "y": values, "other": 0})

    source = dd.from_map(draw, range(4)).sample(frac=0.9)
    model = mgknn.KNeighborsRegressor(1, **either.options).fit(source[["x"]], source.y)
    # A row's target is its own value, so it is as far from the query as the row is.
    Q = pd.DataFrame({"x": np.linspace(-2, 2, 20)})
    np.testing.assert_array_equal(np.abs(model.predict(Q) - Q.x), model.kneighbors(Q)[0][:, 0])
    assert model.score(source[["x"]], source.y) > 0.5


def with_value(value, dtype=None):
    values = FRAME.b.tolist()
    values[45] = value
    return FRAME.assign(b=pd.array(values, dtype=dtype or object))


def with_embedding(value):
    return pd.DataFrame({"e": [*X[:45].tolist(), value, *X[46:].tolist()]})


BAD_FRAMES = [
    (with_value(np.nan, float), "NaN, first at row {row}, column 'b'"),
    (with_value(np.inf, float), "infinity .*row {row}, column 'b'"),
    (with_value(None, "Int64"), "'b', contains NaN or a missing value, first at row {row}"),
    (
        with_value(None, "float64[pyarrow]"),
        "'b', contains NaN or a missing value, first at row {row}",
    ),
    (with_value(None, "category"), "'b', contains NaN or a missing value, first at row {row}"),
    (with_value("7"), "'b', must be numeric, but row {row} holds the text '7'"),
    (with_embedding([1, 2]), "'e', is ragged .*row {row} has 2 values, but row 0 has 3"),
    (with_embedding(None), "'e', contains NaN or a missing value, first at row {row}"),
    (with_embedding([1, None, 3]), r"NaN, first at row {row}, column 'e'\[1\]"),
]


def test_errors_name_the_column_and_the_row():
    for frame, cause in [
        *BAD_FRAMES,
        (FRAME.assign(b="text"), "'b', must be numeric, but row 0 holds the text"),
        (FRAME.assign(b=pd.Timestamp(0)), "'b', must be numeric, but has dtype datetime64"),
    ]:
        tables = [] if "'7'" in cause else [pa.Table.from_pandas(frame, preserve_index=False)]
        # Arrow takes pandas's NaN for a null.
        for data in [frame, *tables][
            : 1 if cause.startswith("NaN, first at row {row}, column 'b") else 2
        ]:
            with pytest.raises(ValueError, match=cause.format(row=45)):
                mgknn.Index.build(data, device="cpu")


def test_errors_name_the_partition(either):
    for frame, cause in BAD_FRAMES:
        with pytest.raises(ValueError, match=r"\(partition 1\).*" + cause.format(row=5)):
            either.index(partitioned(frame, (40, 20)))
    model = mgknn.KNeighborsClassifier(**either.options)
    labels = partitioned(with_value(None, "Int64"), (40, 20)).b
    with pytest.raises(ValueError, match=r"y \(partition 1\), column 'b'.* missing .* row 5"):
        model.fit(partitioned(FRAME, (60,)), labels)
    with pytest.raises(ValueError, match="X has 60 rows, but y has 59"):
        model.fit(partitioned(FRAME, (60,)), partitioned(FRAME, (30, 29)).b)
    with pytest.raises(ValueError, match="X has 60 rows, but y has 59"):
        model.fit(X, y).score(chunked(X, (60,)), y[:59])


def test_reordered_columns(either):
    swapped = FRAME[list("acb")]
    model = mgknn.NearestNeighbors(**either.options).fit(partitioned(FRAME, (60,)))
    for queries in swapped, pa.table(dict(swapped.items())), partitioned(swapped, (60,)):
        for search in model.kneighbors, model.index_.search:
            with pytest.raises(ValueError, match="Column 1 of X is 'c', where 'b' was expected"):
                search(queries)
    parts = [dask.delayed(FRAME), dask.delayed(swapped)]
    with pytest.raises(ValueError, match=r"Partition 1 of X has the columns \['a', 'c', 'b'\]"):
        either.index(mixed := dd.from_delayed(parts, meta=FRAME[:0], verify_meta=False))
    with pytest.raises(ValueError, match="Partition 1 of y has the columns"):
        mgknn.KNeighborsRegressor(**either.options).fit(chunked([*X, *X], (120,)), mixed)
    with pytest.raises(ValueError, match="X has the column 'z'"):
        model.index_.search(FRAME.rename(columns={"a": "z"}))


def test_one_column_of_objects_keeps_its_name():
    frame = FRAME.map(decimal.Decimal)
    model = mgknn.NearestNeighbors(device="cpu").fit(frame[["a"]])
    assert model.feature_names_in_.tolist() == ["a"]
    with pytest.raises(ValueError, match="unseen at fit time"):
        model.kneighbors(frame[["b"]])


class GpuSeries(pd.Series):
    """As much of cuDF as mgknn uses. Like cuDF, it refuses to become a NumPy array."""

    _constructor = property(lambda self: GpuSeries)
    _constructor_expanddim = property(lambda self: GpuFrame)

    def to_cupy(self):
        plain = self.to_pandas()
        if plain.isna().to_numpy().any():
            raise ValueError("Column must have no nulls.")
        return sys.modules["cupy"].asarray(plain.to_numpy(float))

    def to_pandas(self):
        return pd.Series(self) if self.ndim == 1 else pd.DataFrame(self)

    def __array__(self, *arguments, **options):
        raise TypeError("Implicit conversion to a host NumPy array is not allowed.")


class GpuFrame(pd.DataFrame):
    _constructor = property(lambda self: GpuFrame)
    _constructor_sliced = GpuSeries
    to_cupy, to_pandas, __array__ = GpuSeries.to_cupy, GpuSeries.to_pandas, GpuSeries.__array__


class GpuLists:
    """A cuDF series of lists."""

    dtype, name, null_count = "list", "e", 0

    def __init__(self, lengths):
        self.list, self.leaves, self.len = self, GpuSeries(X.ravel()), lambda: GpuSeries(lengths)

    def __len__(self):
        return len(X)

    def to_cupy(self):
        raise TypeError("A list column has no CuPy form.")

    def to_pandas(self):
        return with_embedding([1, 2]).e


def test_cudf_frames_go_through_to_cupy(here, monkeypatch):
    if here.device == "cpu":
        monkeypatch.setitem(sys.modules, "cupy", np)
    wanted, frame = expected(here), GpuFrame(FRAME)
    for data in frame, partitioned(frame, (25, 0, 35)), GpuLists([3] * 60):
        model = mgknn.KNeighborsClassifier(4, **here.options).fit(data, GpuSeries(y))
        found = model.kneighbors(data)
        assert isinstance(getattr(found[0], "_meta", found[0]), sys.modules["cupy"].ndarray)
        assert_identical(here.get(*found), wanted)
    with pytest.raises(ValueError, match=r"'b', contains NaN or a missing value, first at row 45"):
        here.index(GpuFrame(with_value(None, "Int64")))
    with pytest.raises(ValueError, match=r"'e', is ragged .*row 45"):
        here.index(GpuLists([3] * 45 + [2] + [3] * 14))
