"""Labels and values come back as they were given, whatever their type and container."""

import datetime as dt
import enum
import importlib
import uuid
from decimal import Decimal
from pathlib import Path

import dask
import dask.array as da
import dask.dataframe as dd
import ml_dtypes
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import mgknn
from tests.oracle import assert_identical

LARGE = [7, 2**63 + 1, 2**63 + 2]
Colour = enum.StrEnum("Colour", "RED GREEN")
#: Runs of integers that float64 would merge, at the ends of each integer type.
INTEGERS = st.builds(
    int.__add__, st.sampled_from([0, 2**53, 2**63, -(2**63), 2**64, 2**100]), st.integers(-2, 2)
)
KINDS = {
    "integer": INTEGERS,
    "integer and float": INTEGERS | st.sampled_from([1.0, 2.0**53]),
    "boolean": st.booleans(),
    "text": st.text("aé1 \0", max_size=3),
    "bytes": st.binary(max_size=2) | st.just(b"\0"),
    "enum": st.sampled_from(Colour),
    "decimal": st.builds(Decimal, INTEGERS),
    "uuid": st.uuids(),
    "date": st.dates(),
    "time with a zone": st.datetimes(
        dt.datetime(1900, 1, 1), dt.datetime(2200, 1, 1), timezones=st.just(dt.UTC)
    ),
}
CONTAINERS = [
    list,
    tuple,
    lambda labels: np.array(labels, object),
    lambda labels: pd.Series(labels, dtype=object),
    lambda labels: polars().Series(labels, dtype=polars().Object),
    lambda labels: polars().DataFrame(
        {name: polars().Series(labels, dtype=polars().Object) for name in "ab"}
    ),
]


def polars():
    """Imported late, so that the GPU tests in this file can run without it."""
    return importlib.import_module("polars")


def rows(count):
    return np.arange(count, dtype=float)[:, None]


def beside(y, count):
    """Rows that are lazy if y is."""
    return da.from_array(rows(count)) if dask.is_dask_collection(y) else rows(count)


def returned(y, count):
    """Each row is its own nearest neighbour."""
    with mgknn.KNeighborsClassifier(1, device="cpu") as model:
        assert model.fit(beside(y, count), y).score(rows(count), y) == 1
        return model.predict(rows(count))


def partitioned(parts):
    """Dask does not hold a partition to the array's type."""
    blocks = [da.from_delayed(dask.delayed(part), part.shape, parts[0].dtype) for part in parts]
    return da.concatenate(blocks)


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=15, derandomize=True)
@given(data=st.data())
def test_labels_of_every_type_come_back(kind, data):
    labels = data.draw(st.lists(KINDS[kind], min_size=1, max_size=5))
    found = returned(data.draw(st.sampled_from(CONTAINERS))(labels), len(labels))
    assert found.reshape(len(labels), -1)[:, -1].tolist() == labels


@settings(max_examples=25, derandomize=True)
@given(st.lists(INTEGERS, min_size=2, max_size=4))
@example(LARGE)
@example([-1, 2**63 + 1, 2**63 + 2])
def test_integers_come_back_from_parts_of_different_types(labels):
    arrays = [np.array([label]) for label in labels]
    assert returned([array[0] for array in arrays], len(labels)).tolist() == labels
    with dask.config.set(scheduler="sync"):
        assert returned(partitioned(arrays), len(labels)).tolist() == labels
    assert returned(pd.DataFrame(dict(enumerate(arrays))), 1).tolist() == [labels]


def test_large_labels_on_a_cluster_and_after_saving(shared_cluster, device, tmp_path):
    model = mgknn.KNeighborsClassifier(1, client=shared_cluster(2), device=device)
    parts = [np.array([7]), np.array(LARGE[1:], np.uint64)]
    objects = (
        polars().Series(LARGE, dtype=polars().Object)
        if device == "cpu"
        else np.array(LARGE, object)
    )
    for y in LARGE, objects, partitioned(parts):
        with model.fit(beside(y, 3), y):
            assert model.classes_.tolist() == model.predict(rows(3)).tolist() == LARGE
            model.save(tmp_path)
        assert mgknn.load(tmp_path, device="cpu").predict(rows(3)).tolist() == LARGE


def test_labels_in_types_that_numpy_or_arrow_lacks():
    ids, times = [uuid.UUID(int=n) for n in (2, 1)], pd.to_datetime([2, 1])
    zoned = [dt.datetime(2020, 1, day, tzinfo=dt.UTC) for day in (2, 1)]
    for y, expected in [
        (polars().Series([2**100 + 1, 2**100], dtype=polars().Int128), [2**100 + 1, 2**100]),
        (pa.array([each.bytes for each in ids], pa.uuid()), ids),
        (pa.array(zoned), zoned),
        (np.array([3, 256], ml_dtypes.bfloat16), [3, 256]),
        ([["a", 10], ["b", 9]], [["a", 10], ["b", 9]]),
        (pd.DataFrame({"t": times, "w": ["a", "b"]}), [[times[0], "a"], [times[1], "b"]]),
    ]:
        assert returned(y, 2).tolist() == expected


def test_numbers_beside_text_become_text_as_in_scikit_learn(shared_cluster):
    for y in [1, "a"], (1.5, "a"), [b"a", "b"], [[1, "a"], ["b", 2]], [[0.5, "a"], [1.5, "b"]]:
        assert_identical([returned(y, 2)], [np.array(y)])
    parts = partitioned([np.array([10, 9]), np.array(["a"])])
    for client in None, shared_cluster(2):
        for y in [10, 9, "a"], parts:
            with mgknn.KNeighborsClassifier(1, client=client, device="cpu") as model:
                assert model.fit(beside(y, 3), y).predict(rows(3)).tolist() == ["10", "9", "a"]
    with pytest.raises(ValueError, match="missing value, first at row 2"):
        returned([1, "a", np.nan], 3)


def test_whatever_numpy_takes_for_a_matrix_is_rows():
    X = rows(3)
    iterable = {"__iter__": lambda _: iter(X)}
    indexed = type("Rows", (), {**iterable, "__len__": X.__len__, "__getitem__": X.__getitem__})
    described = type("Rows", (), {**iterable, "__array_interface__": X.__array_interface__})
    for form in memoryview(X), indexed(), described():
        assert mgknn.Index.build(form, device="cpu").search(form, 1)[1].tolist() == [[0], [1], [2]]
    y = np.eye(3)
    model = mgknn.KNeighborsRegressor(1, device="cpu").fit(X, memoryview(y))
    assert_identical([model.predict(X)], [y])


def test_a_number_and_its_text_are_not_one_class():
    for y in [1, "1"], [b"a", "a"], partitioned([np.array([1]), np.array(["1"])]):
        with pytest.raises(ValueError, match="mixed types"):
            returned(y, 2)


def test_a_masked_value_is_missing_in_any_container():
    masked = [np.ma.array([1, 2]), np.ma.array([3, 4], mask=[False, True])]
    for X in (
        masked,
        tuple(masked),
        pd.Series(masked),
        polars().Series(masked, dtype=polars().Object),
    ):
        with pytest.raises(ValueError, match="missing value, first at row 1"):
            mgknn.Index.build(X, device="cpu")
    for y in masked, [*masked[1]]:
        with pytest.raises(ValueError, match="missing value, first at row 1"):
            mgknn.KNeighborsRegressor(1, device="cpu").fit(rows(2), y)
    assert mgknn.Index.build(masked[:1], device="cpu").search([[1, 2]], 1)[0] == 0


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, ml_dtypes.float8_e5m2, ml_dtypes.int4])
def test_narrow_types_are_widened(shared_cluster, device, dtype):
    X = (np.random.default_rng(0).normal(size=(12, 3)) * 3).astype(dtype)
    wide = X.astype(np.float32)
    with mgknn.Index.build(wide, device=device) as index:
        expected = index.search(wide, 3)
        for form in X, list(X), pd.Series(list(X)):
            assert_identical(index.search(form, 3), expected)
    with mgknn.Index.build(da.from_array(X, 6), client=shared_cluster(2), device=device) as index:
        assert_identical(index.search(wide, 3), expected)


def test_polars_objects_and_wide_integers_are_rows():
    X = np.array([[1.0, 2.0**100], [3.0, 4.0]])
    wide = polars().DataFrame(
        {"a": [1, 3], "b": polars().Series([2**100, 4], dtype=polars().Int128)}
    )
    for form in wide, polars().DataFrame({"v": polars().Series(list(X), dtype=polars().Object)}):
        model = mgknn.NearestNeighbors(n_neighbors=1, device="cpu").fit(form)
        assert not model.index_.search(X, 1)[0].any()


def test_what_is_not_rows_is_told_what_to_pass():
    frame = polars().DataFrame({"x": [0.0]})
    index, model = mgknn.Index.build(frame, device="cpu"), mgknn.NearestNeighbors(device="cpu")
    fitted = mgknn.NearestNeighbors(n_neighbors=1, device="cpu").fit(rows(1))
    for X, advice in [
        ("rows.parquet", "read_parquet.*mgknn build"),
        (Path("rows.npy"), "numpy.load"),
        (["a"], "embedding model"),
        (frame.lazy(), r"X\.collect\(\)"),
        (pyarrow.dataset.dataset(frame.to_arrow()), r"X\.to_table\(\)"),
        (iter([[0.0]]), "a list of rows, not a list_iterator"),
    ]:
        for call in mgknn.Index.build, lambda X: index.search(X, 1), model.fit, fitted.kneighbors:
            with pytest.raises((ValueError, TypeError), match=advice):
                call(X)


def test_a_lazy_radius_result_goes_to_parquet_as_the_manual_says(tmp_path):
    queries = dd.from_pandas(pd.DataFrame({"x": [0.0, 5000.0]}), npartitions=2)
    positions = mgknn.Index.build(rows(2000), device="cpu").radius_search(queries, 1500)[1]
    with dask.config.set({"dataframe.convert-string": False, "scheduler": "sync"}):
        lists = pd.ArrowDtype(pa.list_(pa.int64()))
        queries.assign(near=positions).astype({"near": lists}).to_parquet(tmp_path)
    assert pq.read_table(tmp_path)["near"].to_pylist() == [[*range(1501)], []]
