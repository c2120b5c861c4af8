"""A pass over the user's ids, for the type that holds them all and for any that are repeated."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mgknn.errors import Refusal
from mgknn.storage import contents
from mgknn.storage.readers import columns
from mgknn.storage.readers.table import Batch

_TEXT = pa.string(), pa.large_string(), pa.string_view(), pa.uuid()
#: Text that comes back the same from an integer, unlike 007.
_INTEGER = "^(0|-?[1-9][0-9]*)$"
_BUCKETS = 256


def _is_integer(kind: Any) -> bool:
    """Warehouses export their integer keys as decimals with no fraction."""
    kind = columns.plain(kind)
    return bool(pa.types.is_integer(kind) or (pa.types.is_decimal(kind) and not kind.scale))


def can_hold_ids(kind: Any) -> bool:
    return _is_integer(kind) or kind in _TEXT or columns.plain(kind) in _TEXT


def check_type(field: Any, url: str) -> None:
    if not can_hold_ids(field.type):
        raise Refusal(
            f"Column {field.name!r} of {url} holds {columns.holds(field)}, but ids must be text, "
            "UUIDs or integers."
        )


def as_text(batch: Batch, name: str) -> Any:
    column = batch.column(name)
    if (given := batch.records.column(name)).type == pa.uuid():
        column = pa.array(map(str, given.to_pylist()), pa.string())
    return column.cast(pa.large_string())


def column(batch: Batch, name: str, kind: Any) -> Any:
    """As the type that the survey found."""
    return as_text(batch, name) if kind == pa.large_string() else batch.column(name).cast(kind)


class Repeats:
    """Ids that outgrow a step's memory wait in a temporary file, in buckets by their hash."""

    def __init__(self, stack: ExitStack) -> None:
        self._stack, self._waiting, self._size = stack, list[Any](), 0
        self._file: Any = None

    def add(self, texts: Any) -> None:
        self._waiting.append(texts)
        self._size += texts.nbytes
        if self._size > contents.STEP_BYTES // 4:
            self._spill()

    def _spill(self) -> None:
        texts = pa.chunked_array(self._waiting, pa.large_string()).combine_chunks()
        self._waiting, self._size = [], 0
        buckets = np.fromiter(map(hash, texts.to_pylist()), np.int64, len(texts)) % _BUCKETS
        records = pa.record_batch(
            {"id": texts.take(buckets.astype(np.uint8).argsort(kind="stable"))}
        )
        if self._file is None:
            self._file = self._stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            self._writer = pa.ipc.new_file(self._file, records.schema)
        for start, stop in pairwise([0, *np.bincount(buckets, minlength=_BUCKETS).cumsum()]):
            self._writer.write_batch(records[start:stop])

    def _groups(self) -> Iterator[list[Any]]:
        if self._file is None:
            yield self._waiting
            return
        self._spill()
        self._writer.close()
        reader = pa.ipc.open_file(self._file)
        for bucket in range(_BUCKETS):
            numbers = range(bucket, reader.num_record_batches, _BUCKETS)
            yield [reader.get_batch(number)["id"] for number in numbers]

    def found(self) -> tuple[int, list[str]]:
        """How many ids are repeated, and the first few in the alphabet."""
        total, examples = 0, list[str]()
        for group in self._groups():
            ids, counts = pc.value_counts(pa.chunked_array(group, pa.large_string())).flatten()
            repeated = ids.filter(pc.greater(counts, 1))
            total += len(repeated)
            examples = sorted(examples + repeated.sort()[:3].to_pylist())[:3]
        return total, examples


class IdSurvey:
    def __init__(self, name: str, repeats: Repeats | None, known: Any) -> None:
        """`known` is the ids' type in the index that the rows are for, if there is one."""
        self.name, self._repeats, self._known = name, repeats, known
        self._given: set[Any] = set()
        #: The integer types that hold every id so far.
        self._fitting = [pa.int64(), pa.uint64()]

    def add(self, batch: Batch) -> None:
        if not len(batch.records):
            return
        kind, texts = batch.records.column(self.name).type, as_text(batch, self.name)
        self._given.add(columns.plain(kind))
        untyped = batch.decimal_point and self._known != pa.large_string()
        if _is_integer(kind) or (
            untyped and pc.all(pc.match_substring_regex(texts, _INTEGER)).as_py()
        ):
            self._fitting = [each for each in self._fitting if _fits(texts, each)]
        else:
            self._fitting = []
        if self._repeats:
            self._repeats.add(texts)

    def type(self) -> Any:
        """Integers that no type holds are kept as text."""
        if not self._fitting:
            return pa.large_string()
        if self._given and all(map(pa.types.is_integer, self._given)):
            own = np.result_type(*(kind.to_pandas_dtype() for kind in self._given))
            if own.kind != "f":
                return pa.from_numpy_dtype(own)
        return self._fitting[0]


def _fits(texts: Any, kind: Any) -> bool:
    try:
        texts.cast(kind)
    except pa.ArrowInvalid:
        return False
    return True
