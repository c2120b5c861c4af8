"""A file of named arrays, as columns: each array's first axis is the rows."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
import pyarrow as pa

from mgknn.arrays import Array
from mgknn.inputs.cells import as_cells
from mgknn.inputs.matrices import stored_type
from mgknn.storage.readers import columns
from mgknn.storage.readers.table import Batch, DataFile, Sink, reading, with_sink


class Stored(Protocol):
    """An array in a file. It pickles as a reference."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype[Any]: ...

    @property
    def chunk_rows(self) -> int | None:
        """The rows that are stored together; None if it can be read only from its start."""

    def slices(self, spans: Sequence[range]) -> Iterator[Array]:
        """Those successive rows."""


def _value_type(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Integers stay as they are, as they may be ids; and booleans, as they may be packed."""
    return dtype.newbyteorder("=") if dtype.kind in "iub" else stored_type(dtype, "")


def _field(name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
    if dtype.kind in "SUT" and len(shape) == 1:
        return pa.field(name, pa.large_string())
    if dtype.kind in "bM" and len(shape) == 1:
        return pa.field(name, _column(np.empty(0, dtype)).type)
    if dtype.kind not in "biuf" or not shape or 0 in shape[1:]:
        what = "pickled objects" if dtype.kind == "O" else dtype
        return columns.unusable(name, f"{what} of shape {shape}")
    kind = pa.from_numpy_dtype(_value_type(dtype))
    for length in shape[:0:-1]:
        kind = pa.list_(kind, length)
    return pa.field(name, kind)


def _column(values: Array) -> Any:
    if values.dtype.kind in "bM" and values.ndim == 1:  # They may be attributes.
        return as_cells(values, "An array")
    if values.dtype.kind not in "biuf":
        return pa.array(values.tolist(), pa.large_string())
    with np.errstate(over="ignore"):
        column = pa.array(np.require(values, _value_type(values.dtype), ["C", "A"]).ravel())
    for length in values.shape[:0:-1]:
        column = pa.FixedSizeListArray.from_arrays(column, length)
    return column


@dataclass(frozen=True)
class _Rows:
    url: str
    arrays: Mapping[str, Stored]
    step: int
    #: The number in the file of the arrays' first row.
    origin: int
    rows: range

    def batches(self, start: int, stop: int) -> Iterator[Batch]:
        starts, origin = range(start, stop, self.step), self.origin
        spans = [range(at - origin, min(at + self.step, stop) - origin) for at in starts]
        readers = [array.slices(spans) for array in self.arrays.values()]
        with reading(self.url):
            for at, *slices in zip(starts, *readers, strict=True):
                yield Batch(self.url, pa.record_batch([*map(_column, slices)], [*self.arrays]), at)


class Arrays(DataFile):
    """A file's only array may have the empty name, and be stored as successive `blocks`."""

    def __init__(
        self, url: str, *blocks: Mapping[str, Stored], others: Mapping[str, str] | None = None
    ) -> None:
        """`others` says what each array that cannot be read holds."""
        self.url, self._blocks = url, blocks
        self.is_named = "" not in blocks[0]
        fields = [columns.unusable(name, holds) for name, holds in (others or {}).items()]
        for name, array in blocks[0].items():
            if not self.is_named:
                self._check_matrix([block[name] for block in blocks])
            dtype = np.result_type(*{block[name].dtype for block in blocks})
            fields.append(_field(name, array.shape, dtype))
        self.schema = pa.schema(fields)

    def _check_matrix(self, arrays: Sequence[Stored]) -> None:
        shape = arrays[0].shape
        for array in arrays:
            if array.shape[1:] != shape[1:]:
                raise ValueError(
                    f"{self.url} holds several arrays, and one of shape {array.shape} does not "
                    f"continue the first, of shape {shape}. Save the vectors by themselves."
                )
            stored_type(array.dtype, self.url)
        if len(shape) < 2 or not shape[-1] or set(shape[1:-1]) - {1}:
            raise ValueError(
                f"{self.url} must hold a matrix with one row a vector, but has shape {shape}."
            )

    def conventional(self, queries: bool) -> tuple[str, ...]:
        """That of ann-benchmarks."""
        matrices = {field.name for field in self.schema if columns.is_list(field.type)}
        return ("test" if queries else "train",) if matrices >= {"train", "test"} else ()

    def choose(self, others: Collection[str | None]) -> tuple[str, ...]:
        if not any(columns.is_list(field.type) for field in self.schema):
            found = columns.listing(self.schema.names) or "no arrays"
            raise ValueError(f"{self.url} has no matrix of numbers. It has {found}.")
        return super().choose(others)

    def pieces(self, names: Sequence[str], step: int, sink: Sink | None) -> Iterator[_Rows]:
        origin = 0
        for block in self._blocks:
            arrays = {name: block[name] for name in with_sink(names, sink)}
            n_rows, together = block[names[0]].shape[0], block[names[0]].chunk_rows or 1
            for name in (name for name, array in arrays.items() if array.shape[0] != n_rows):
                raise ValueError(
                    f"{self.url} has {n_rows} rows in {names[0]!r}, but {block[name].shape[0]} in "
                    f"{name!r}."
                )
            size = max(1, step // together) * together if together <= 4 * step else step
            whole = _Rows(self.url, arrays, size, origin, range(origin, origin := origin + n_rows))
            if sink:
                narrow = replace(whole, arrays={n: block[n] for n in sink.names}, step=2**18)
                for batch in narrow.batches(whole.origin, origin):
                    sink.add(batch)
            if any(array.chunk_rows is None for array in arrays.values()):
                size = max(1, n_rows)
            for start in range(0, n_rows, size):
                yield replace(whole, rows=whole.rows[start : start + size])
