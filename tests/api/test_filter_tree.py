"""Filter trees and users' conditions, against the same rules in plain Python."""

import datetime as dt
import math
import operator
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mgknn.filters.tree import And, Flags, IsNull, Not, OneOf, Or, Range, evaluate
from mgknn.filters.where import parse
from mgknn.inputs.attributes import as_attributes

ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


def passing(tree, table, positions):
    bits = evaluate(tree, table, positions)
    assert (bits.dtype, len(bits)) == (np.uint8, -(-len(positions) // 8))
    return np.unpackbits(bits, count=len(positions), bitorder="little").astype(bool).tolist()


def rows_where(cells, *condition):
    table = as_attributes({"c": cells})
    tree = parse([("c", *condition)], table.schema, len(table))
    return np.flatnonzero(passing(tree, table, range(len(table)))).tolist()


def holds(tree, row):
    value = row.get(getattr(tree, "column", None))
    present = [v for v in (value if isinstance(value, list) else [value]) if v is not None]
    match tree:
        case And(parts):
            return all(holds(part, row) for part in parts)
        case Or(parts):
            return any(holds(part, row) for part in parts)
        case Not(part):
            return not holds(part, row)
        case OneOf(_, values, negated):
            return any((v in values.to_pylist()) != negated for v in present)
        case Range(_, bounds):
            return any(all(ORDERS[o](v, b.as_py()) for o, b in bounds) for v in present)
        case IsNull():
            return value is None
        case Flags(bits, length):
            return (at := row["id"]) < length and bool(bits[at // 8] >> at % 8 & 1)


small = st.integers(0, 15)
names = st.sampled_from(["number", "list", "nulls", "lists of nulls", "absent", "id", "position"])
bounds = st.tuples(st.sampled_from(list(ORDERS)), small.map(pa.scalar))
sets = st.lists(small, max_size=30).map(lambda values: pa.array(values, pa.int64()))
trees = st.recursive(
    st.builds(OneOf, names, sets, st.booleans())
    | st.builds(Range, names, st.lists(bounds, max_size=2).map(tuple))
    | st.builds(IsNull, names)
    | st.builds(Flags, st.binary(min_size=4, max_size=4), st.integers(0, 32)),
    lambda parts: (
        parts.map(Not)
        | st.lists(parts, max_size=3).map(tuple).map(And)
        | st.lists(parts, max_size=3).map(tuple).map(Or)
    ),
    max_leaves=4,
)


@settings(max_examples=150)
@given(trees, st.integers(0, 2**32))
def test_any_tree_over_a_chunked_and_sliced_table(tree, seed):
    rng = np.random.default_rng(seed)

    def some(n):
        return [None if v > 15 else v for v in rng.integers(0, 20, n).tolist()]

    lists = [None if n == 4 else some(n) for n in rng.integers(0, 5, 30)]
    table = pa.table(
        {
            "number": pa.array(some(30), pa.int64()),
            "list": pa.array(lists, pa.large_list(pa.int64())),
            "nulls": pa.nulls(30),
            "lists of nulls": [[None], [], None] * 10,
        }
    )
    start, cut, stop = sorted(rng.integers(0, 31, 3))
    table = pa.concat_tables([table[start:cut], table[cut:stop]])
    scattered = np.sort(rng.choice(40, len(table), replace=False))
    copy = pickle.loads(pickle.dumps(tree))
    assert {tree: True}[copy]
    for positions in range(start, stop), scattered:
        places = [{"id": at, "position": at} for at in positions]
        rows = [row | place for row, place in zip(table.to_pylist(), places, strict=True)]
        assert passing(copy, table, positions) == [holds(tree, row) for row in rows]
        assert passing(copy, None, positions) == [holds(tree, row) for row in places]


def test_trees_are_equal_only_if_they_mean_the_same():
    ones = [1, 1.0, True, "1"]
    leaves = [OneOf("a", pa.array([one])) for one in ones]
    leaves += [Range("a", ((order, pa.scalar(one)),)) for one in ones for order in "<>"]
    leaves += [Range("a", (("<", pa.scalar(n, pa.timestamp("ns"))),)) for n in (1, 2)]
    leaves += [OneOf("b", pa.array([1])), OneOf("a", pa.array([1]), True), IsNull("a")]
    leaves += [And(()), Or(()), Not(And(())), Flags(b"\1", 1), Flags(b"\1", 2)]
    assert len(set(leaves)) == len(leaves)
    assert OneOf("a", pa.array([0, 2, 1, None, 2])[1:]) == OneOf("a", pa.array([1, 2]))
    assert And(tuple(leaves)) == And(tuple(leaves[::-1]))
    assert Flags(b"\xff", 3) == Flags(np.array([7], np.uint8), 3)


def test_deep_and_wide_trees():
    deep = IsNull("a")
    for level in range(200):
        deep = (And, Or)[level % 2]((deep,))
    assert passing(pickle.loads(pickle.dumps(deep)), None, range(2)) == [True, True]
    wide = Or(tuple(Range("id", ((">", pa.scalar(n)),)) for n in range(10_000)))
    assert passing(wide, None, range(2)) == [False, True]


EDGES = [0, 1, -1, 127, 128, -128, -129, 2**24 + 1, 2**53, 2**53 + 1, 2**63 - 1, 2**63, -(2**63)]
EDGES += [2**64 - 1, 2**70, 10**400, -(10**400), -0.0, 0.1, 2.5, -0.5, 2.0**63, 1e300]
EDGES += [math.inf, -math.inf]


@pytest.mark.parametrize("dtype", ["int8", "int64", "uint64", "float32", "float64"])
def test_numbers_compare_exactly(dtype):
    with np.errstate(over="ignore"):
        if floats := dtype.startswith("f"):
            cells = np.array([float(e) for e in EDGES if abs(e) != 10**400]).astype(dtype)
        else:
            held = range(np.iinfo(dtype).min, np.iinfo(dtype).max + 1)
            cells = np.array([e for e in [*EDGES, 2, 3] if type(e) is int and e in held], dtype)
    for value in EDGES:
        meant = float(np.float32(0.1)) if dtype == "float32" and value == 0.1 else value
        for name, test in (ORDERS | {"==": operator.eq, "!=": operator.ne}).items():
            expected = [i for i, cell in enumerate(cells.tolist()) if test(cell, meant)]
            assert rows_where(cells, name, value) == expected, (name, value)
    assert rows_where(cells, "in", EDGES) == [
        i for i, cell in enumerate(cells.tolist()) if cell in EDGES or (floats and 0 < cell < 1)
    ]


DAYS = [dt.date(2024, 1, 1), dt.date(2024, 1, 2), None]
NOON = dt.datetime(2024, 1, 1, 12)
INSTANTS = np.array([NOON, NOON], "M8[ns]") + np.arange(2)
ZONED = [NOON.replace(tzinfo=dt.UTC)]
TAGS = [["a", "b"], ["b", None], [], None]


@pytest.mark.parametrize(
    ("cells", "condition", "expected"),
    [
        (DAYS, ("==", "2024-01-02"), [1]),
        (DAYS, ("==", NOON), []),
        (DAYS, (">=", NOON), [1]),
        (DAYS, ("in", [np.datetime64("2024"), NOON]), [0]),
        (INSTANTS, ("==", NOON), [0]),
        ([NOON], ("in", INSTANTS[1:]), []),
        (INSTANTS, ("==", pd.Timestamp(INSTANTS[1])), [1]),
        (INSTANTS, (">=", INSTANTS[1]), [1]),
        (INSTANTS, ("<", "2024-01-01T12:00:00.000000001"), [0]),
        (INSTANTS, ("<", dt.date.max), [0, 1]),
        (ZONED, ("==", "2024-01-01T14:00+02:00"), [0]),
        ([dt.time(9), dt.time(17)], (">", "12:30"), [1]),
        ([True, False, None], ("=", np.False_), [1]),
        ([True, False, None], (">", False), [0]),
        (["a", "é", None], (">", "z"), [1]),
        (["a", "b", None], ("!=", "a"), [1]),
        (["a", "b", None], ("not in", []), [0, 1]),
        (["a", "b", None], ("in", {"a", None}), [0, 2]),
        (["a", "b", None], ("not in", pd.Series(["a", None])), [1]),
        ([1.0, math.nan, None], ("==", math.nan), [1, 2]),
        ([1.0, math.nan, None], ("!=", None), [0]),
        ([1, 2], ("in", np.array([2, 2**63], np.uint64)), [1]),
        ([1, 2], ("in", pl.Series([2.0, 1.5])), [1]),
        ([None], ("<", "anything"), []),
        ([None], ("!=", 1), []),
        (TAGS, ("==", "b"), [0, 1]),
        (TAGS, ("!=", "a"), [1, 2]),
        (TAGS, ("==", None), [3]),
        ([[], None], ("not in", [1]), [0]),
    ],
)
def test_conditions(cells, condition, expected):
    assert rows_where(cells, *condition) == expected


@pytest.mark.parametrize(
    ("cells", "value"),
    [
        ([1], "1"),
        ([1], True),
        ([1], np.timedelta64(1, "ns")),
        ([True], 1),
        (["a"], 1),
        (["a"], "\ud800"),
        (DAYS, 1),
        (DAYS, "soon"),
        (DAYS, ZONED[0]),
        (ZONED, NOON),
        (ZONED, "2024-01-01"),
        ([dt.time(9)], NOON),
    ],
)
def test_a_value_of_the_wrong_type(cells, value):
    for condition in ("==", value), ("<", value), ("in", [value]):
        with pytest.raises(ValueError, match="column 'c' holds"):
            rows_where(cells, *condition)


def test_the_forms_of_where():
    def found(where):
        return passing(parse(where, None, 3), None, range(3))

    assert parse(None, None, 3) is None
    assert parse([], None, 3) == And(())
    assert found([["id", ">", 0], ["position", "<", 2]]) == [False, True, False]
    assert found([[("id", "==", 0)], [("id", ">", 1)]]) == [True, False, True]
    for make in list, np.array, pd.Series, pl.Series, pa.array:
        assert found(make([True, False, True])) == [True, False, True]
    assert found(pd.array([True, None, False])) == [True, False, False]


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ([("price", "<", 1)], "'price'.*It has 'id', 'position'"),
        ([("id", "~", 1)], "operator '~'"),
        ([("id", "in", 1)], "takes a list"),
        ([("id", "==", [1])], "takes one value"),
        ([("id", "<", None)], "no order"),
        ([("id", "<")], "in place of a condition"),
        ([[]], "in place of such a list"),
        (("id", "<", 1), "Put the condition in a list"),
        ("id < 1", "must be a list"),
        (len, "must be a list"),
        (np.arange(3), "array of int64"),
        ([True], "1 entries, but the index has 3"),
    ],
)
def test_a_bad_where(where, message):
    with pytest.raises(ValueError, match=message):
        parse(where, None, 3)
