"""Taking in ids and attributes: no value changes, whatever it comes from or is cast to."""

import datetime as dt
import decimal
import math
import uuid

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mgknn.inputs import dataset, partitions
from mgknn.inputs.attributes import as_attributes, as_ids, completed, fitted, lookup_ids
from mgknn.inputs.lazy import lazy_matrix
from mgknn.inputs.matrices import as_type

TEXT, NOON, UUID = pa.large_string(), dt.datetime(2024, 1, 1, 12), uuid.UUID(int=5)
COLUMNS = {
    "count": [1, 2, 3],
    "price": [0.5, None, 2.0],
    "sold": [True, None, False],
    "brand": ["a", None, "é"],
    "day": [NOON.date(), None, NOON.date()],
    "seen": [NOON, NOON, None],
    "hour": [NOON.time(), None, None],
    "tags": [["a", None], [], None],
    "none": [None] * 3,
}


@pytest.mark.parametrize(
    "make", [dict, pd.DataFrame, pl.DataFrame, pa.table, lambda c: pa.table(c).to_pylist()]
)
def test_attributes_from_any_library(make):
    table = as_attributes(make(COLUMNS))
    assert table.to_pydict() == COLUMNS
    assert (table["brand"].type, table["tags"].type) == (TEXT, pa.large_list(TEXT))
    assert not table.schema.metadata


@pytest.mark.parametrize(
    ("cells", "kind", "values"),
    [
        (pd.Categorical(["a", None]), TEXT, ["a", None]),
        (pl.Series(["a", None], dtype=pl.Categorical), TEXT, ["a", None]),
        (pd.array([1, None], "Int8"), pa.int8(), [1, None]),
        ([np.int8(1), pd.NA, math.nan], pa.int64(), [1, None, None]),
        ([2**63, None], pa.uint64(), [2**63, None]),
        ([np.float32(1), np.float32("nan")], pa.float32(), [1, None]),
        (np.array([1, np.nan], np.float16), pa.float32(), [1, None]),
        (np.ma.array([1, 2], ">i4", mask=[0, 1]), pa.int32(), [1, None]),
        (np.eye(2, dtype=bool), pa.large_list(pa.bool_()), [[True, False], [False, True]]),
        (pa.array([[0], [math.nan], None])[1:], pa.large_list(pa.float64()), [[None], None]),
        (pa.array([[1], None], pa.list_(pa.int8(), 1)), pa.large_list(pa.int8()), [[1], None]),
        ([np.datetime64("2024-01-01T12"), None], pa.timestamp("s"), [NOON, None]),
        ([pd.Timestamp(1), pd.NaT], pa.timestamp("ns"), [pd.Timestamp(1), None]),
        ([UUID], TEXT, [str(UUID)]),
        (np.empty((0, 2)), pa.large_list(pa.float64()), []),
    ],
)
def test_the_types_are_few(cells, kind, values):
    column = as_attributes({"c": cells})["c"]
    assert (column.type, column.to_pylist()) == (kind, values)


@pytest.mark.parametrize(
    "cells",
    [
        [1, "a"],
        [1.5, True],
        [2**53 + 1, 0.5],
        [-1, 2**63],
        [NOON.date(), NOON],
        [NOON, NOON.replace(tzinfo=dt.UTC)],
        [{"a": 1}],
        [[[1]]],
        [b"a"],
        ["\ud800"],
        [decimal.Decimal(1)],
        np.array([1j]),
        pd.period_range("2024", periods=1, freq="D"),
        "text",
        1,
    ],
)
def test_other_columns_are_refused_by_name(cells):
    with pytest.raises(ValueError, match="column 'c'"):
        as_attributes({"c": cells})


def test_names_and_lengths():
    assert as_attributes([{"a": 1}, {"b": 2}]).to_pydict() == {"a": [1, None], "b": [None, 2]}
    assert as_attributes(pd.DataFrame({"a": [1]}, pd.Index([7], name="i"))).column_names == ["a"]
    for data, message in [
        ({"id": [1]}, "reserved"),
        ({0: [1]}, "must be text"),
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), "2 columns named 'a'"),
        ({"a": [1], "b": []}, "'b', has 0 rows"),
        ([1], "must be a frame"),
    ]:
        with pytest.raises(ValueError, match=message):
            as_attributes(data)


def test_nothing_is_shared_with_the_caller():
    values, frame = np.arange(2), pd.DataFrame({"a": [0, 1], "b": pd.array([0, 1])})
    ids, table = as_ids(values), as_attributes(frame)
    values[0] = frame.iloc[0, 0] = frame.iloc[0, 1] = 9
    assert [each.to_pylist() for each in (ids, *table.columns)] == [[0, 1]] * 3


def test_ids():
    for make in list, np.array, pd.Series, pd.Index, pd.DataFrame, pl.Series, pa.array:
        assert as_ids(make([2**62 + 1, -1])) == pa.array([2**62 + 1, -1])
        assert as_ids(make(["a", ""])) == pa.array(["a", ""], TEXT)
    assert as_ids(range(2)) == as_ids(np.arange(2, dtype=np.uint8)) == pa.array([0, 1])
    assert as_ids([2**63 + 1, np.int64(7)]) == pa.array([2**63 + 1, 7], pa.uint64())
    assert as_ids(np.array([])).type == pa.null()
    for bad in [1.0], [True], [1, True], [1, "a"], [1, None], [2**64], [[1]], "a", 1, {1}:
        with pytest.raises(ValueError, match="ids"):
            as_ids(bad)


def test_ids_to_look_up():
    unsigned, text = (pa.schema({"id": kind}) for kind in (pa.uint64(), TEXT))
    assert lookup_ids([-1, 2**63, 2**70], unsigned) == pa.array([2**63], pa.uint64())
    assert lookup_ids(np.array([2**63, 1], np.uint64), None) == pa.array([1])
    assert lookup_ids({UUID}, text) == pa.array([str(UUID)], TEXT)
    assert lookup_ids([], text).type == TEXT
    for ids, schema, message in (
        ([1], text, "are text"),
        (["a"], None, "are int"),
        (1, None, "list"),
    ):
        with pytest.raises(ValueError, match=message):
            lookup_ids(ids, schema)


NUMBERS = st.sampled_from(["int8", "int64", "uint64", "float32", "float64"])
EDGES = [0, -1, 127, 128, 2**24 + 1, 2**60, 2**63 - 1, 2**63, 2**64 - 1, 0.1, 1e300, math.inf]


def kept_as(value, dtype):
    """None if it cannot be."""
    if dtype.startswith("f"):
        with np.errstate(over="ignore"):
            near = np.dtype(dtype).type(value).item()
        return near if near == value or (type(value) is float and near != math.inf) else None
    known = np.iinfo(dtype)
    return int(value) if known.min <= value <= known.max and not value % 1 else None


@settings(max_examples=200)
@given(st.lists(st.sampled_from(EDGES), min_size=1, max_size=2), NUMBERS, NUMBERS, st.booleans())
def test_a_cast_changes_no_value(values, source, target, listed):
    def column(values, dtype):
        kind = pa.type_for_alias(dtype)
        if listed:
            return pa.table({"c": pa.array([[0], None, values], pa.large_list(kind))})[1:]
        return pa.table({"c": pa.array([None, *values], kind)})

    values = [kept for value in values if (kept := kept_as(value, source)) is not None]
    expected = column(kept := [kept_as(value, target) for value in values], target)
    if None in kept:
        with pytest.raises(ValueError, match="'c' has the type"):
            fitted(column(values, source), expected.schema)
    else:
        assert fitted(column(values, source), expected.schema) == (expected, expected.schema)


def test_the_schema_grows():
    first = as_attributes({"a": ["x"], "b": [None], "c": [[]], "d": [[1]], "left": [1]})
    write = as_attributes({"new": [1], "d": [[]], "c": [["y"]], "b": [2], "a": np.array([np.nan])})
    table, schema = fitted(write, first.schema)
    assert (table.column_names, schema.names) == (write.column_names, [*first.column_names, "new"])
    both = pa.concat_tables([completed(each, schema, 1) for each in (first, table, None)])
    assert both.select(["b", "c"]).to_pydict() == {"b": [None, 2, None], "c": [[], ["y"], None]}
    for name, cells in ("a", [1]), ("b", [True]), ("b", ["1"]), ("c", ["y"]), ("d", [["1"]]):
        with pytest.raises(ValueError, match=f"'{name}' has the type"):
            fitted(as_attributes({name: cells}), schema)


def test_rows_in_the_type_of_the_index():
    assert as_type(np.array([[0.1]]), np.float16) == np.float16(0.1)
    assert as_type(np.array([[255.0]]), np.uint8).dtype == np.uint8
    for value, dtype in (1e5, "float16"), (0.5, "int8"), (-1, "uint8"), (2.0**31, "int32"):
        with pytest.raises(ValueError, match=f"{dtype}, which cannot hold {value}, at row 1"):
            as_type(np.array([[0], [value]]), dtype)


def gather(X, **rest):
    def compute(parts):
        return dask.compute(*parts, scheduler="sync", optimize_graph=False)

    return partitions.gather(X, None, None, compute, **rest)


X, IDS = np.arange(12.0).reshape(6, 2), np.arange(6)[::-1]
FRAME = pd.DataFrame({"a": np.arange(6), "b": list("uvwxyz")})


@pytest.mark.parametrize("lazy", ["X", "ids", "attributes", "X ids attributes"])
def test_any_input_may_be_lazy(lazy):
    given = {"X": X, "ids": IDS, "attributes": FRAME}
    collections = da.from_array(X, 4), da.from_array(IDS, ((1, 0, 5),)), dd.from_pandas(FRAME, 3)
    types = {"dtype": np.dtype("f4"), "schema": pa.schema({"a": pa.float32(), "other": TEXT})}
    expected = dataset.in_memory(y=None, kind=None, **given, **types)[1]
    given |= {name: each for name, each in zip(given, collections, strict=True) if name in lazy}
    described, block = gather(**given, **types)
    assert block.table == expected.table
    assert described.schema == pa.schema({"id": pa.int64(), "a": pa.float32(), "b": TEXT})
    np.testing.assert_array_equal(block.rows, X.astype("f4"), strict=True)


def test_partitions_agree_on_types():
    def frame(*parts):
        parts = [dask.delayed(pd.DataFrame({"a": pd.Series(p, dtype=object)})) for p in parts]
        with dask.config.set({"dataframe.convert-string": False}):
            return dd.from_delayed(parts, meta={"a": object})

    attributes, ids = frame([None] * 2, [1, 2], [0.5, 3]), frame([1, 2, 3], [4, 5, 2**63])
    described, block = gather(X, ids=ids, attributes=attributes)
    assert block.table.schema == described.schema == pa.schema({"id": pa.uint64(), "a": "f8"})
    with pytest.raises(ValueError, match=r"'a' has the type .* in another"):
        gather(X, attributes=frame([1] * 3, ["a"] * 3))


def test_lengths_and_repeats():
    for ids, message in (IDS[1:], "6 rows, but ids has 5"), (IDS % 5, "repeated: 0"):
        with pytest.raises(ValueError, match=message):
            dataset.in_memory(X, None, None, ids=ids)
        with pytest.raises(ValueError, match=message):
            gather(X, ids=da.from_array(ids, 3))


def test_a_shuffle_is_shared_or_warned_of():
    frame = dd.from_pandas(FRAME, 2).shuffle("b", shuffle_method="disk")
    rows = lazy_matrix(frame[["a"]], alone=False)
    _, block = gather(rows, ids=frame["a"], attributes=frame[["b"]])
    assert block.rows[:, 0].tolist() == block.table["id"].to_pylist()
    with pytest.warns(RuntimeWarning, match="X and ids come from separate runs"):
        gather(rows, ids=IDS)
