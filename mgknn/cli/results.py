"""Writing a search's result a batch at a time. The file appears whole or not at all."""

from __future__ import annotations

import os
import pickle
import tempfile
import uuid
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from mgknn.arrays import Array
from mgknn.storage.folder import Folder

#: ``distances``, ``positions`` and perhaps ``ids``, one row a query; perhaps ``query_ids``.
Batch = dict[str, Array]
#: Text that a spreadsheet would run, and that gets an apostrophe before it. So does text that has
#: one, so that dropping the first gives any id back.
_FORMULA = r"(?s)^((?:['\t\r\n]|\s*[-+=@\x{ff0b}\x{ff0d}\x{ff1d}\x{ff20}]).*)"


def write(url: str, batches: Iterable[Batch]) -> None:
    """Whatever is wrong with `url` shows before the first batch is asked for."""
    parent, _, name = url.rpartition("/")
    folder, suffix = Folder(parent or "/"), os.path.splitext(name)[1].lower()
    if suffix not in _WRITERS:
        raise ValueError(f"The result's name must end in .parquet, .csv or .npz, unlike {name!r}.")
    if parent.endswith(":/"):
        raise ValueError(f"{url} names a bucket or a host, but the result is a file in one.")
    if folder.has_folder(name):
        raise IsADirectoryError(f"{url} is a folder, but the result is one file.")
    pending = f".{name}.{uuid.uuid4().hex[:8]}"
    folder.make("")
    try:
        with folder.create(pending) as file:
            _WRITERS[suffix](file, batches)
        folder.move(pending, name)
    finally:
        with suppress(OSError):  # It would hide the first error, or fail a result that is whole.
            folder.remove(pending)


def _neighbours(batches: Iterable[Batch]) -> Iterator[Any]:
    """Arrow tables with one row a neighbour, ready for a join. Padding is left out."""
    start = 0
    for batch in batches:
        count, k = batch["positions"].shape
        table = {"query": np.arange(start, start + count).repeat(k)}
        if "query_ids" in batch:
            table["query_id"] = batch["query_ids"].repeat(k)
        table["rank"] = np.tile(np.arange(k), count)
        for column in "position", "id", "distance":
            if f"{column}s" in batch:
                table[column] = batch[f"{column}s"].ravel()
        yield pa.table(table).filter(table["position"] >= 0)
        start += count


def _write_tables(kind: Any, file: Any, tables: Iterable[Any]) -> None:
    writer = None
    with ExitStack() as stack:
        for table in tables:
            writer = writer or stack.enter_context(kind(file, table.schema))
            writer.write_table(table)


def _parquet(file: Any, batches: Iterable[Batch]) -> None:
    _write_tables(pq.ParquetWriter, file, _neighbours(batches))


def _csv(file: Any, batches: Iterable[Batch]) -> None:
    _write_tables(pyarrow.csv.CSVWriter, file, map(_without_formulas, _neighbours(batches)))


def _without_formulas(table: Any) -> Any:
    for number, field in enumerate(table.schema):
        if pa.types.is_string(field.type):
            column = pc.replace_substring_regex(table[number], _FORMULA, r"'\1")
            table = table.set_column(number, field, column)
    return table


def _fixed_width(texts: Array) -> Array:
    """Which NumPy loads without pickle."""
    if (fixed := texts.astype(str)).tolist() != texts.tolist():
        raise ValueError("An id ends in a NUL character, which .npz would drop. Write .parquet.")
    return fixed


def _npz(file: Any, batches: Iterable[Batch]) -> None:
    """An archive takes one array after another, so the batches wait on disk."""
    with tempfile.TemporaryFile() as waiting, zipfile.ZipFile(file, "w") as archive:
        n_batches = n_queries = 0
        types: dict[str, np.dtype[Any]] = {}
        for batch in batches:
            batch = {name: _fixed_width(a) if a.dtype == object else a for name, a in batch.items()}
            types = {n: np.result_type(a.dtype, types.get(n, a.dtype)) for n, a in batch.items()}
            n_batches, n_queries = n_batches + 1, n_queries + len(batch["positions"])
            pickle.dump(batch, waiting)

        def again() -> Iterator[Batch]:
            waiting.seek(0)
            return (pickle.load(waiting) for _ in range(n_batches))

        for name, dtype in types.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                shape = (n_queries, *batch[name].shape[1:])
                header = {"descr": dtype.str, "fortran_order": False, "shape": shape}
                np.lib.format.write_array_header_1_0(member, header)
                for each in again():
                    member.write(each[name].astype(dtype).tobytes())


_WRITERS = {".parquet": _parquet, ".csv": _csv, ".npz": _npz}
