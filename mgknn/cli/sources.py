"""The command's inputs: data files of any format, a saved index, and queries to match."""

from __future__ import annotations

import os
from collections.abc import Sequence

from mgknn.search.metrics import Metric
from mgknn.storage import arrayfiles, columns, listing, manifest, parquet
from mgknn.storage.contents import Contents, Header
from mgknn.storage.folder import Folder, absolute, within
from mgknn.storage.ids import Ids
from mgknn.storage.table import Table

EUCLIDEAN = Metric("euclidean")


def _is_index(path: str) -> bool:
    return manifest.is_index(Folder(absolute(path)))


def _open(path: str) -> Table | parquet.Dataset:
    url = absolute(path)
    is_folder = Folder(url).has_folder()
    if not is_folder and not Folder(url).has():
        raise FileNotFoundError(f"{url} does not exist, or is not a plain file.")
    suffix = os.path.splitext(url)[1].lower()
    if suffix == ".npy":
        return arrayfiles.open_npy(url)
    if suffix in arrayfiles.VECTORS:
        return arrayfiles.open_vectors(url, arrayfiles.VECTORS[suffix])
    if _is_index(path):
        raise ValueError(f"{url} is a saved index, where a data file was expected.")
    if not is_folder and not listing.is_parquet(url):
        raise ValueError(f"{url} is none of .npy, Parquet, .fvecs and .bvecs.")
    return parquet.Dataset(url)


def data(path: str, names: Sequence[str], id_column: str | None) -> Table:
    if isinstance(source := _open(path), parquet.Dataset):
        return source.table(names, id_column)
    if names or id_column is not None:
        raise ValueError(f"--column and --id-column are for Parquet, which {source.url} is not.")
    return source


def summary(table: Table) -> str:
    """Names the columns, so that a stray one among them is noticed."""
    made = f" from {columns.listing(table.columns)}" * bool(table.columns)
    if table.ids and table.ids.shape:
        made += f", with {table.ids.shape[0]} bytes for each id,"
    return f"{sum(part.n_rows for part in table.parts)} rows of {table.width} {table.dtype}{made}"


def ids_of(header: Header) -> Ids | None:
    return ids if isinstance(ids := header.described.targets, Ids) else None


def rows_and_queries(
    rows_path: str, path: str, metric: Metric | None, names: Sequence[str], id_column: str | None
) -> tuple[Contents, Table]:
    """The options are for the rows if those are in Parquet, and then for the queries where they
    fit. Otherwise they are for the queries."""
    source = None if _is_index(rows_path) else _open(rows_path)
    if source is None:
        rows = _saved(rows_path, metric)
    elif isinstance(source, Table):
        rows = source.contents(metric or EUCLIDEAN)
    else:
        rows = source.table(names, id_column).contents(metric or EUCLIDEAN)
    ids, spent = ids_of(rows.header), isinstance(source, parquet.Dataset)
    if ids and ids.name == id_column:
        id_column = None
    if isinstance(queries := _open(path), Table):
        table = data(path, () if spent else names, id_column)
    else:
        present = set(queries.schema.names)
        known = tuple(map(str, rows.header.feature_names or ()))
        if not names or set(names) == set(known) or (spent and not present.issuperset(names)):
            # By name, so that their order cannot differ; unless the queries are lists.
            lists = any(columns.is_list(field.type) for field in queries.schema)
            names = () if lists and not present.issuperset(known) else known
        table = queries.table(
            names, id_column or (ids.name if ids and ids.name in present else None)
        )
    if table.width != rows.header.described.width:
        made = f" ({columns.listing(table.columns)})" * bool(table.columns)
        raise ValueError(
            f"The queries in {table.url} have {table.width} values each{made}, but the rows of "
            f"{rows.url} have {rows.header.described.width}."
        )
    return rows, table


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
