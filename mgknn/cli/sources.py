"""The command's inputs: data files of any format, a saved index, and queries to match."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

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


def _is_index(path: str) -> bool:
    folder = Folder(absolute(path))
    try:
        return manifest.is_index(folder)
    except PermissionError:
        # Without the right to list, a store will not say that there is no manifest.
        if folder.has():
            return False
        raise


def _open(path: str, header: bool | None, *names: str | None) -> Dataset:
    if _is_index(path):
        raise ValueError(f"{absolute(path)} is a saved index, where a data file was expected.")
    return Dataset(absolute(path), Hints(header, {*filter(None, names)}))


def data(
    path: str, names: Sequence[str], id_column: str | None, header: bool | None = None
) -> Table:
    return _open(path, header, *names, id_column).table(names, id_column)


def summary(table: Table) -> str:
    """Names the columns, so that a stray one among them is noticed."""
    layout = table.layout
    made = f" from {columns.listing(table.columns)}" * bool(table.columns)
    return f"{table.n_rows} rows of {layout.width} {layout.dtype}{made}"


def rows_and_queries(
    rows_path: str,
    path: str,
    metric: Metric | None,
    names: Sequence[str],
    id_column: str | None,
    header: bool | None,
) -> tuple[Contents, Table]:
    """The options are for the rows if those are in a file with columns, and then for the queries
    where they fit. Otherwise they are for the queries."""
    if _is_index(rows_path):
        rows, spent = _saved(rows_path, metric), False
    else:
        source = _open(rows_path, header, *names, id_column)
        spent = source.first.schema.names != [""]
        table = source.table(names, id_column) if spent else source.table((), None)
        rows = table.contents(metric or EUCLIDEAN)
    id_name, width = rows.header.described.id_name, rows.header.described.width
    queries = _open(path, header, *names, id_column, id_name)
    if not _has(first := queries.first, names) and spent:
        names = ()
    if id_name is not None and id_column in (None, id_name):
        id_column = id_name if _has_ids(first, id_name, width) else None
    table = queries.table(_query_columns(rows.header, first, names), id_column, True)
    if table.layout.width != width:
        made = f" ({columns.listing(table.columns)})" * bool(table.columns)
        raise ValueError(
            f"The queries in {table.url} have {table.layout.width} values each{made}, but the rows "
            f"of {rows.url} have {width}."
        )
    return rows, table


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


def _query_columns(rows: Header, queries: DataFile, names: Sequence[str]) -> Sequence[str]:
    """Those that the rows came from, by name, so that their order cannot differ."""
    spelt = partial(columns.spelt, queries.schema)
    known = tuple(map(str, rows.feature_names or ()))
    if names and {*spelt(*names)} != {*spelt(*known)}:
        return names
    lists = {field.name for field in queries.schema if columns.is_vector(field.type)}
    if (column := rows.described.column) is not None and spelt(column)[0] in lists:
        return queries.conventional(queries=True) or (column,)
    by_name = _has(queries, known) or (queries.is_named and not lists)
    return known if by_name else ()


def check_apart(url: str, *inputs: Contents) -> None:
    """A folder's files can be links to anywhere."""
    for each in inputs:
        for source in {each.url, *(getattr(part, "url", each.url) for part in each.parts)}:
            if within(url, source):
                raise ValueError(f"The result would overwrite or join the input {source}.")


def _saved(path: str, metric: Metric | None) -> Contents:
    saved = manifest.read(Folder(absolute(path)))
    if metric and metric != saved.header.metric:
        raise ValueError(
            f"{saved.url} was built with the {saved.header.metric.name} metric. Leave out "
            "--metric and -p, or build it again."
        )
    return saved
