"""Ids and attributes as one Arrow table, in the types of the index that takes them."""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from mgknn import arrow
from mgknn.arrow import Table
from mgknn.inputs import columns, tables
from mgknn.inputs.cells import as_cells, kind_of
from mgknn.inputs.ids import as_ids as as_ids
from mgknn.inputs.ids import check_unique as check_unique
from mgknn.inputs.ids import lookup_ids as lookup_ids


def as_attributes(data: Any, name: str = "attributes") -> Table:
    import pyarrow as pa

    names, given = _named_columns(data, name)
    for label, count in Counter(names).items():
        if not isinstance(label, str):
            raise ValueError(f"The names of {name} must be text, but one is {label!r}.")
        if label in arrow.RESERVED:
            hint = ", or pass it as ids" if label == arrow.ID else ""
            raise ValueError(f"The name {label!r} in {name} is reserved. Rename the column{hint}.")
        if count > 1:
            raise ValueError(f"{name} has {count} columns named {label!r}. Keep one.")
    each = [as_cells(c, f"{name}, column {n!r},") for n, c in zip(names, given, strict=True)]
    for label, cells in zip(names, each, strict=True):
        if len(cells) != len(each[0]):
            raise ValueError(
                f"{name}, column {label!r}, has {len(cells)} rows, but column {names[0]!r} has "
                f"{len(each[0])}."
            )
    return pa.Table.from_arrays(each, names)


def _named_columns(data: Any, name: str) -> tuple[list[Any], list[Any]]:
    if isinstance(data, Mapping):
        return list(data), list(data.values())
    if columns.is_listed(data) and all(isinstance(row, Mapping) for row in data):
        keys = list({key: None for row in data for key in row})
        return keys, [[row.get(key) for row in data] for key in keys]
    if tables.is_table(data) and (names := tables.column_names(data)) is not None:
        return names, [column for column, _ in tables.labelled_columns(data, name)]
    raise ValueError(
        f"{name} must be a frame, an Arrow table, a dict of columns or a list with a dict for each "
        f"row, not this {type(data).__name__}."
    )


def check_length(n_rows: int, length: int, name: str) -> None:
    if n_rows != length:
        raise ValueError(f"X has {n_rows} rows, but {name} has {length}. Give one for each row.")


def table_of(ids: Any, attributes: Any, n_rows: int) -> Table | None:
    """Both side by side. Either may be None."""
    if ids is None and attributes is None:
        return None
    table = as_attributes({} if attributes is None else attributes)
    if table.num_columns:
        check_length(n_rows, len(table), "attributes")
    if ids is not None:
        check_length(n_rows, len(ids := as_ids(ids)), "ids")
        table = _table([arrow.ID, *table.column_names], [ids, *table.columns])
    return table if table.num_columns else None


def id_table(ids: Any, name: str) -> Table:
    return _table([arrow.ID], [as_ids(ids, name)])


def _table(names: list[str], cells: list[Any]) -> Table:
    import pyarrow as pa

    return pa.Table.from_arrays(cells, names)


def fitted(table: Table | None, schema: Any) -> tuple[Table | None, Any]:
    """A write's table in the index's types, and the index's schema with what the write adds."""
    if table is None or schema is None:
        return table, schema if table is None else table.schema
    import pyarrow as pa

    names, cells, changes = table.column_names, table.columns, {}
    for i, name in enumerate(names):
        known = schema.field(at).type if (at := schema.get_field_index(name)) >= 0 else None
        if known is not None and cells[i].type != known:
            cells[i] = _fitted(cells[i], known, name)
        if known is None or cells[i].type != known:
            changes[name] = cells[i].type
    if changes:
        schema = pa.schema({field.name: field.type for field in schema} | changes)
    return _table(names, cells), schema


def _fitted(cells: Any, known: Any, name: str) -> Any:
    if (cast := _cast(cells, known)) is not None:
        return cast
    subject = "The ids have" if name == arrow.ID else f"The attribute {name!r} has"
    same = kind_of(cells.type) == kind_of(known)
    raise ValueError(
        f"{subject} the type {known} in the index, which cannot hold "
        f"{'all of ' * same}these values of the type {cells.type}. Convert them first."
    )


def _cast(cells: Any, kind: Any) -> Any:
    """None if a value would change. What the null type stands for is left as it is."""
    import pyarrow as pa
    import pyarrow.compute as pc

    if cells.type == kind or pa.types.is_null(kind):
        return cells
    if cells.null_count == len(cells):  # pandas calls these floats, whatever they stand for.
        return pa.nulls(len(cells), kind)
    if kind_of(cells.type) != kind_of(kind):
        return None
    if pa.types.is_large_list(kind):
        lists = pa.concat_arrays(cells.chunks)  # With no offset, and no elements but their own.
        if (elements := _cast(lists.values, kind.value_type)) is None:
            return None
        return pa.LargeListArray.from_arrays(lists.offsets, elements, mask=lists.is_null())
    floats = pa.types.is_floating(cells.type), pa.types.is_floating(kind)
    try:
        cast = cells.cast(kind, safe=not any(floats))
    except pa.ArrowInvalid:
        return None
    if all(floats):
        return cast if pc.is_inf(cast).equals(pc.is_inf(cells)) else None
    if any(floats):
        # Arrow's own check refuses large integers that a float does hold. A cast that overflows
        # may come back right, so the extremes are compared too.
        back = cast.cast(cells.type, safe=False)
        if not back.equals(cells) or pc.min_max(cast).as_py() != pc.min_max(cells).as_py():
            return None
    return cast


def completed(table: Table | None, schema: Any, n_rows: int) -> Table:
    """Exactly the schema's columns, which are null where the table lacks them."""
    import pyarrow as pa

    nulls = functools.cache(functools.partial(pa.nulls, n_rows))
    given = {} if table is None else dict(zip(table.column_names, table.columns, strict=True))
    cells = [
        _fitted(given[field.name], field.type, field.name)
        if field.name in given
        else nulls(field.type)
        for field in schema
    ]
    return pa.Table.from_arrays(cells, schema=schema)


def united(pieces: Sequence[Table], schema: Any) -> Table:
    """Each column from the successive pieces that have it, in the type that the schema gives it."""
    import pyarrow as pa

    chunks: dict[str, list[Any]] = {}
    for piece in filter(len, pieces):
        for name, cells in zip(piece.column_names, piece.columns, strict=True):
            cast = _fitted(cells, schema.field(name).type, name)
            chunks.setdefault(name, []).extend(getattr(cast, "chunks", [cast]))
    return pa.table({name: pa.chunked_array(each) for name, each in chunks.items()})


def common_schema(schemas: Sequence[Any]) -> Any:
    """For all the partitions of an input, each of which has the types that its own values need."""
    import pyarrow as pa

    kinds: dict[str, Any] = {}
    for field in itertools.chain(*schemas):
        earlier = kinds.get(field.name, field.type)
        if (kind := _common(earlier, field.type)) is None:
            raise ValueError(
                f"The column {field.name!r} has the type {earlier} in one partition and "
                f"{field.type} in another. Give it one type."
            )
        kinds[field.name] = kind
    return pa.schema(kinds)


def _common(first: Any, second: Any) -> Any:
    import pyarrow as pa

    if first == second or pa.null() in (first, second):
        return second if first == pa.null() else first
    if kind_of(first) != kind_of(second):
        return None
    if pa.types.is_large_list(first):
        kind = _common(first.value_type, second.value_type)
        return None if kind is None else pa.large_list(kind)
    if pa.types.is_timestamp(first):
        return pa.timestamp(
            max(first.unit, second.unit, key=["s", "ms", "us", "ns"].index), first.tz
        )
    if {first, second} == {pa.int64(), pa.uint64()}:
        return pa.uint64()
    pair = [pa.schema({"": kind}) for kind in (first, second)]
    return pa.unify_schemas(pair, promote_options="permissive").types[0]
