"""The command's inputs: data files of any format, a saved index, and queries to match."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from mgknn.arrow import ID
from mgknn.inputs.matrices import stored_type
from mgknn.search.coded import is_coded
from mgknn.search.metrics import Metric
from mgknn.storage import manifest
from mgknn.storage.contents import Contents, Header
from mgknn.storage.folder import Folder, absolute, within
from mgknn.storage.readers import columns
from mgknn.storage.readers.dataset import Dataset, Table
from mgknn.storage.readers.delimited import Hints
from mgknn.storage.readers.idsurvey import can_hold_ids
from mgknn.storage.readers.table import DataFile

EUCLIDEAN = Metric("euclidean")


def is_index(path: str) -> bool:
    folder = Folder(absolute(path))
    try:
        return manifest.is_index(folder)
    except PermissionError:
        # Without the right to list, a store will not say that there is no manifest.
        if folder.has():
            return False
        raise


def _open(path: str, header: bool | None, *names: str | None) -> Dataset:
    if is_index(path):
        raise ValueError(f"{absolute(path)} is a saved index, where a data file was expected.")
    return Dataset(absolute(path), Hints(header, {*filter(None, names)}))


def data(
    path: str,
    names: Sequence[str],
    id_column: str | None,
    header: bool | None = None,
    attributes: Sequence[str] = (),
) -> Table:
    return _open(path, header, *names, id_column, *attributes).table(
        names, id_column, False, attributes
    )


def summary(table: Table, index: Header) -> str:
    """Names the columns, so that a stray one among them is noticed."""
    layout = table.layout
    packed = index.metric.bits and layout.dtype == bool
    dtype = "bool" if packed else stored_type(layout.dtype, "", is_coded(index.described.dtype))
    made = f" from {columns.listing(table.columns)}" * bool(table.columns)
    if kept := [f"{f.name!r} ({f.type})" for f in layout.schema or () if f.name != ID]:
        made += f", with {', '.join(kept)},"
    return f"{table.n_rows} rows of {layout.width} {dtype}{made}"


def rows_and_queries(
    rows_path: str,
    path: str,
    metric: Metric | None,
    names: Sequence[str],
    id_column: str | None,
    header: bool | None,
    attributes: Sequence[str] = (),
) -> tuple[Contents, Table]:
    """The options are for the rows if those are in a file with columns, and then for the queries
    where they fit. Otherwise they are for the queries."""
    if is_index(rows_path):
        rows, spent = manifest.read(Folder(absolute(rows_path))), False
        check_metric(rows.header, metric, rows.url)
    else:
        source = _open(rows_path, header, *names, id_column, *attributes)
        spent = source.first.schema.names != [""]
        given = (names, id_column) if spent else ((), None)
        rows = source.table(*given, False, attributes).as_index(metric or EUCLIDEAN)
    return rows, queries(path, rows.header, rows.url, names, id_column, header, spent)


def queries(
    path: str,
    rows: Header,
    shown: str,
    names: Sequence[str],
    id_column: str | None,
    header: bool | None,
    spent: bool = False,
) -> Table:
    """`spent` says that the options were for the rows, so that the queries need not fit them."""
    known = rows.described
    source = _open(path, header, *names, id_column, id_name := _id_name(rows))
    if not _has(first := source.first, names) and spent:
        names = ()
    if id_name is not None and id_column in (None, id_name):
        id_column = id_name if _has_ids(first, id_name, rows.width) else None
    table = source.table(_same_columns(rows, first, names, True), id_column, True, index=known)
    _check_width(table, "queries", rows.width, shown)
    return table


def new_rows(
    path: str,
    rows: Header,
    shown: str,
    names: Sequence[str],
    id_column: str | None,
    attributes: Sequence[str],
    header: bool | None,
) -> Table:
    """For an index, whose columns are found by name."""
    known = rows.described
    kept = [name for name in getattr(known.schema, "names", ()) if name != ID]
    id_name = _id_name(rows) if id_column is None else id_column
    first = (source := _open(path, header, *names, id_name, *kept, *attributes)).first
    if id_column is None and first.id_column is not None:
        id_name = first.id_column
    elif id_column is None and id_name is not None and not _has(first, [id_name]):
        raise ValueError(
            f"{shown} has ids, but {first.url} has no column {id_name!r}. Name the ids' column "
            "with --id-column."
        )
    names = _same_columns(rows, first, names, False)
    table = source.table(names, id_name, False, attributes, known)
    _check_width(table, "rows", rows.width, shown)
    return table


def ids_in(path: str, id_column: str | None, rows: Header) -> list[str]:
    name = (_id_name(rows) or ID) if id_column is None else id_column
    return _open(path, None, name).ids(name)


def _id_name(rows: Header) -> str | None:
    """An index that was made in Python has no column that its ids came from."""
    known = rows.described
    return (
        ID if known.id_name is None and ID in getattr(known.schema, "names", ()) else known.id_name
    )


def _check_width(table: Table, what: str, width: int, shown: str) -> None:
    if table.layout.width != width:
        made = f" ({columns.listing(table.columns)})" * bool(table.columns)
        raise ValueError(
            f"The {what} in {table.url} have {table.layout.width} values each{made}, but the rows "
            f"of {shown} have {width}."
        )


def _has(file: DataFile, names: Sequence[str]) -> bool:
    return set(columns.spelt(file.schema, *names)) <= set(file.schema.names)


def _has_ids(file: DataFile, name: str, width: int) -> bool:
    """A column's number, or its name in another case, says too little by itself."""
    if file.is_named and name in file.schema.names:
        return True
    if not _has(file, [name]):
        return False
    is_spare = len(file.schema) != width or any(map(columns.is_list, file.schema.types))
    return is_spare and can_hold_ids(file.id_field(*columns.spelt(file.schema, name)).type)


def _same_columns(
    rows: Header, file: DataFile, names: Sequence[str], queries: bool
) -> Sequence[str]:
    """Those that the rows came from, by name, so that their order cannot differ."""
    spelt = partial(columns.spelt, file.schema)
    known = tuple(map(str, rows.feature_names or ()))
    if names and {*spelt(*names)} != {*spelt(*known)}:
        return names
    lists = {field.name for field in file.schema if columns.is_vector(field.type)}
    if (column := rows.described.column) is not None and spelt(column)[0] in lists:
        return file.conventional(queries) or (column,)
    by_name = _has(file, known) or (file.is_named and not lists)
    return known if by_name else ()


def check_apart(url: str, *inputs: Contents) -> None:
    """A folder's files can be links to anywhere."""
    for each in inputs:
        for source in {each.url, *(getattr(part, "url", each.url) for part in each.parts)}:
            if within(url, source):
                raise ValueError(f"The result would overwrite or join the input {source}.")


def check_metric(rows: Header, metric: Metric | None, shown: str) -> None:
    if metric and metric != replace(rows.metric, packed=False, bits=0):
        raise ValueError(
            f"{shown} was built with the {rows.metric.name} metric. Leave out --metric and -p, or "
            "build it again."
        )


def has_changed(rows: Contents) -> bool:
    """Whether it is a saved index that a writer or a save has since replaced files of."""
    return is_index(rows.url) and manifest.read(Folder(rows.url)).parts != rows.parts
