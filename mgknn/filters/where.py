"""The ``where`` that users give, checked and made into a tree."""

from __future__ import annotations

import contextlib
import reprlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from mgknn import arrow
from mgknn.filters.tree import And, Filter, Flags, IsNull, Not, OneOf, Or, Range
from mgknn.filters.values import Scale
from mgknn.inputs.cells import as_cells, plain
from mgknn.inputs.ids import integers_held
from mgknn.inputs.lazy import is_lazy

_OPERATORS = ("==", "!=", "<", "<=", ">", ">=", "in", "not in")
_FORMS = (
    "where must be a list of (column, operator, value), all of which must hold; a list of such "
    "lists, any of which may; or a boolean array with one entry a position."
)


def parse(where: Any, schema: Any, n_positions: int) -> Filter | None:
    """An empty list gives ``And(())``, as nothing else does.

    Comparisons are exact, but that a float is first rounded to the type of a float32 column, as it
    is when written. A date stands for its midnight, and ISO 8601 text for a date or a time.

    NaN and NaT mean None. A null matches ``== None`` and an ``in`` that lists None, and nothing
    else. On a list column ``!=`` and ``not in`` hold if no element is equal, and the other
    operators if any element meets them. A null in a boolean array is false.
    """
    if where is None or isinstance(where, Filter):
        return where
    if not isinstance(where, list | tuple):
        return _flags(where, n_positions)
    if not where:
        return And(())
    if isinstance(where[0], bool | np.bool_ | None):
        return _flags(where, n_positions)
    if _is_condition(where):
        raise ValueError(f"{_FORMS} Put the condition in a list: [{reprlib.repr(where)}].")
    alternatives = []
    for group in [where] if _is_condition(where[0]) else where:
        if not isinstance(group, list | tuple) or not group or _is_condition(group):
            raise ValueError(f"{_FORMS} It holds {reprlib.repr(group)} in place of such a list.")
        alternatives.append(_joined(And, [_condition(each, schema) for each in group]))
    return _joined(Or, alternatives)


def _is_condition(item: Any) -> bool:
    return isinstance(item, list | tuple) and len(item) > 0 and isinstance(item[0], str)


def _joined(junction: type[And | Or], parts: list[Filter]) -> Filter:
    return parts[0] if len(parts) == 1 else junction(tuple(parts))


def _flags(where: Any, n_positions: int) -> Flags:
    if not isinstance(where, list | tuple) and not hasattr(where, "__len__"):
        raise ValueError(f"{_FORMS} It is a {type(where).__name__}.")
    if isinstance(where, str | bytes | Mapping) or getattr(where, "ndim", 1) != 1:
        raise ValueError(f"{_FORMS} It is {reprlib.repr(where)}.")
    if not (type(where) is np.ndarray and where.dtype == bool):
        if (cells := as_cells(where, "where")).type != "bool":
            raise ValueError(f"{_FORMS} It is an array of {cells.type}.")
        where = cells.fill_null(False).to_numpy(zero_copy_only=False)
    if len(where) != n_positions:
        raise ValueError(
            f"where has {len(where)} entries, but the index has {n_positions} positions. A boolean "
            "filter needs one for each, also for those of deleted rows."
        )
    return Flags(np.packbits(where, bitorder="little"), n_positions)


def _type_of(column: str, schema: Any) -> Any:
    import pyarrow as pa

    if schema is not None and (at := schema.get_field_index(column)) >= 0:
        return schema.field(at).type
    if column in (arrow.ID, arrow.POSITION):
        return pa.int64()
    known = list(dict.fromkeys([arrow.ID, arrow.POSITION, *getattr(schema, "names", ())]))
    more = f" and {len(known) - 50} more" if len(known) > 50 else ""
    raise ValueError(
        f"where names the column {column!r}, which the index lacks. It has "
        f"{', '.join(map(repr, known[:50]))}{more}."
    )


def _condition(condition: Any, schema: Any) -> Filter:
    import pyarrow as pa

    if not _is_condition(condition) or len(condition) != 3:
        raise ValueError(f"{_FORMS} It holds {reprlib.repr(condition)} in place of a condition.")
    column, operator, value = condition
    kind = _type_of(column, schema)
    if not isinstance(operator, str) or operator not in (*_OPERATORS, "="):
        raise ValueError(
            f"where has the unknown operator {operator!r} for {column!r}. Use one of "
            f"{', '.join(_OPERATORS)}."
        )
    listed = pa.types.is_large_list(kind)
    scale = Scale(column, kind.value_type if listed else kind)
    if operator.endswith("in") != _is_collection(value):
        wanted = "a list of values" if operator.endswith("in") else "one value (a list takes 'in')"
        raise ValueError(
            f"The operator {operator!r} for {column!r} takes {wanted}, not {reprlib.repr(value)}."
        )
    if operator[0] in "<>":
        if plain(value) is None:
            raise ValueError(
                f"where has {column!r} {operator} {value!r}, but a missing value has no order. "
                "Use == None or != None."
            )
        return Or(()) if scale.type == pa.null() else Range(column, (scale.bound(operator, value),))
    values, missing = _members(value if operator.endswith("in") else [value], scale)
    if operator not in ("!=", "not in"):
        return _joined(Or, [OneOf(column, values)] * bool(len(values)) + [IsNull(column)] * missing)
    if not len(values):
        return Not(IsNull(column))
    if listed:
        return Not(Or((IsNull(column), OneOf(column, values))))
    return OneOf(column, values, negated=True)


def _is_collection(value: Any) -> bool:
    is_one = isinstance(value, str | bytes | Mapping) or getattr(value, "ndim", 1) == 0
    return isinstance(value, Iterable) and not is_one


def _members(given: Any, scale: Scale) -> tuple[Any, bool]:
    """The values that the column could hold, and whether None was among them."""
    import pyarrow as pa

    if is_lazy(given):
        raise ValueError("The values in where must be in memory. Compute them first.")
    given = given if hasattr(given, "__getitem__") else list(given)
    # A long list of the column's own type need not be looked at value by value.
    with contextlib.suppress(ValueError):
        cells = as_cells(given, "where")
        if cells.type == scale.type:
            return cells.drop_null(), cells.null_count > 0
        if pa.types.is_integer(cells.type) and pa.types.is_integer(scale.type):
            return integers_held(cells.drop_null(), scale.type), cells.null_count > 0
        given = given if isinstance(given, list | tuple | np.ndarray) else cells
    present = [value for value in map(plain, given) if value is not None]
    return scale.equal([] if scale.type == pa.null() else present), len(present) < len(given)
