"""The Arrow table that goes with a block of rows. Arrow is imported only where there is one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

Table: TypeAlias = Any

#: The names that no attribute may have. A table has positions only if they are not successive, and
#: vectors only in a result.
ID, POSITION, VECTOR = RESERVED = "id", "position", "vector"


def to_bytes(table: Table) -> Any:
    """An Arrow IPC file, as a buffer."""
    import pyarrow as pa

    with pa.ipc.new_file(sink := pa.BufferOutputStream(), table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue()


def from_bytes(data: Any) -> Table:
    """It shares the memory of `data`."""
    import pyarrow as pa

    return pa.ipc.open_file(pa.py_buffer(data)).read_all()


def copied(table: Table | None) -> Table | None:
    """Arrow shares the memory of NumPy arrays, which their owner may go on to change."""
    if table is None:
        return None
    import pyarrow as pa

    columns = [pa.concat_arrays(column.chunks) for column in table.columns]
    return pa.table(columns, table.column_names)


@dataclass(frozen=True)
class Packed:
    """Unpickles as the table. Arrow's own pickle of a slice holds all that it was cut from."""

    table: Table | None

    def __reduce__(self) -> tuple[Any, ...]:
        return (type(None), ()) if self.table is None else (from_bytes, (to_bytes(self.table),))


def concatenate(parts: Sequence[tuple[Table | None, int]]) -> Table | None:
    """Tables with their numbers of rows. A column that one of them lacks is null there."""
    if not (tables := [table for table, _ in parts if table is not None and table.num_columns]):
        return None
    import pyarrow as pa

    name = tables[0].column_names[0]
    filled = [
        t if t is not None and t.num_columns else pa.table({name: pa.nulls(n)}) for t, n in parts
    ]
    return pa.concat_tables(filled, promote_options="default")
