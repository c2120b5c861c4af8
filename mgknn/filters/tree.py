"""A filter as a tree of tests, and the rows of a table that pass it.

The logic has two values. A null fails every test but `IsNull`, as does a column that the table
lacks, and `Not` simply inverts.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xxhash

from mgknn import arrow
from mgknn.arrays import Array

_KERNELS = {"<": "less", "<=": "less_equal", ">": "greater", ">=": "greater_equal"}

#: Up to so many values, comparing with each is quicker than looking every row up in a hash table.
_FEW_NUMBERS, _FEW_TEXTS = 10, 1


@dataclass(frozen=True, eq=False)
class Filter:
    """Filters key a cache of masks, so each is hashed and compared by a digest, made once."""

    digest: bytes = field(init=False, repr=False)

    def _seal(self, *content: Any, **fields: Any) -> None:
        digest = xxhash.xxh3_128(type(self).__name__.encode())
        for part in content:
            data = part.encode(errors="surrogatepass") if isinstance(part, str) else part
            digest.update(xxhash.xxh3_128_digest(data))
        vars(self).update(fields, digest=digest.digest())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Filter) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)


@dataclass(frozen=True, eq=False)
class _Junction(Filter):
    parts: tuple[Filter, ...]

    def __post_init__(self) -> None:
        self._seal(*sorted({part.digest for part in self.parts}))

    def __reduce__(self) -> tuple[Any, ...]:
        """The usual way recurses further for each level of a tree."""
        return type(self), (self.parts,)


class And(_Junction):
    """With no parts, every row passes."""


class Or(_Junction):
    """With no parts, no row passes."""


@dataclass(frozen=True, eq=False)
class Not(Filter):
    part: Filter

    def __post_init__(self) -> None:
        self._seal(self.part.digest)

    def __reduce__(self) -> tuple[Any, ...]:
        return Not, (self.part,)


@dataclass(frozen=True, eq=False)
class OneOf(Filter):
    """The value, or any element of a list, is among `values`, or if `negated` is not."""

    column: str
    #: An Arrow array of the type of the column or of its elements. It is kept sorted and distinct.
    values: Any
    negated: bool = False

    def __post_init__(self) -> None:
        import pyarrow as pa

        values = self.values.drop_null()
        if pa.types.is_floating(values.type):
            # Arrow's sets go by bits: NaN would equal itself, and the two zeros would differ.
            numbers = np.array(values.to_pylist(), f"f{values.type.byte_width}")
            zeros = np.array([0.0, -0.0] if (numbers == 0).any() else [], numbers.dtype)
            values = pa.array(np.append(np.unique(numbers[abs(numbers) > 0]), zeros))
        elif len(values) and not _ascends(values):
            values = values.unique().sort()
        content = pa.record_batch([values], ["values"]).serialize()
        self._seal(self.column, f"{values.type} {self.negated}", content, values=values)


def _ascends(values: Any) -> bool:
    """The positions that a search has found come so, and sorting them again would be slow."""
    import pyarrow as pa

    return pa.types.is_integer(values.type) and bool(((v := values.to_numpy())[1:] > v[:-1]).all())


@dataclass(frozen=True, eq=False)
class Range(Filter):
    """The value, or one element of a list, meets all the `bounds`."""

    column: str
    #: Each is one of < <= > >= and an Arrow scalar.
    bounds: tuple[tuple[str, Any], ...]

    def __post_init__(self) -> None:
        # A time's count of units: Python's own types have no nanoseconds.
        bounds = {
            f"{operator} {b.type} {b.value if hasattr(b, 'value') else b.as_py()!r}"
            for operator, b in self.bounds
        }
        self._seal(self.column, *sorted(bounds))

    def __reduce__(self) -> tuple[Any, ...]:
        """A scalar is pickled as a Python value, which not every time has. An array is not."""
        import pyarrow as pa

        return _range, (self.column, [(operator, pa.repeat(b, 1)) for operator, b in self.bounds])


def _range(column: str, bounds: list[tuple[str, Any]]) -> Range:
    return Range(column, tuple((operator, array[0]) for operator, array in bounds))


@dataclass(frozen=True, eq=False)
class IsNull(Filter):
    column: str

    def __post_init__(self) -> None:
        self._seal(self.column)


@dataclass(frozen=True, eq=False)
class Flags(Filter):
    """A bit for each position, in little bit order. Positions from `length` on fail."""

    bits: Any = field(repr=False)
    length: int

    def __post_init__(self) -> None:
        bits = np.frombuffer(self.bits, np.uint8, _n_bytes(self.length)).copy()
        bits[-1:] &= 0xFF >> (-int(self.length) % 8)
        self._seal(str(self.length), bits, bits=bits)


def evaluate(tree: Filter, table: arrow.Table | None, positions: range | Array) -> Array:
    """A bit for each row, in little bit order. The spare bits of the last byte mean nothing."""
    return _Rows(table, positions).passing(tree) if len(positions) else np.empty(0, np.uint8)


class _Rows:
    """Each method returns bits that its caller may change."""

    def __init__(self, table: arrow.Table | None, positions: range | Array) -> None:
        self._table, self._positions = table, positions

    def passing(self, tree: Filter) -> Array:
        match tree:
            case And(parts) | Or(parts):
                every = isinstance(tree, And)
                bits, join = self._all(every), np.bitwise_and if every else np.bitwise_or
                for part in parts:
                    join(bits, self.passing(part), out=bits)
                return bits
            case Not(part):
                return ~self.passing(part)
            case OneOf(name, values, negated):
                return self._any(name, lambda column: _among(column, values, negated))
            case Range(name, bounds):
                return self._any(name, lambda column: _within(column, bounds))
            case IsNull(name):
                column = self._column(name)
                return self._all(True) if column is None else _bits(column.is_null())
            case Flags(bits, length):
                return self._flagged(bits, length)
        raise TypeError(f"{tree!r} is not a filter.")

    def _all(self, passing: bool) -> Array:
        return np.full(_n_bytes(len(self._positions)), 0xFF * passing, np.uint8)

    @functools.cached_property
    def _numbers(self) -> Any:
        import pyarrow as pa

        at = self._positions
        at = np.arange(at.start, at.stop, at.step) if isinstance(at, range) else at
        buffers = [None, pa.py_buffer(np.ascontiguousarray(at, np.int64))]
        return pa.Array.from_buffers(pa.int64(), len(at), buffers)

    def _column(self, name: str) -> Any:
        if self._table is not None and (at := self._table.schema.get_field_index(name)) >= 0:
            return self._table.column(at)
        return self._numbers if name in (arrow.ID, arrow.POSITION) else None

    def _any(self, name: str, test: Callable[[Any], Array]) -> Array:
        import pyarrow.compute as pc

        if (column := self._column(name)) is None or column.null_count == len(column):
            return self._all(False)
        if not hasattr(column.type, "value_type"):
            return test(column)
        if (elements := pc.list_flatten(column)).null_count == len(elements):
            return self._all(False)
        hits = np.unpackbits(test(elements), count=len(elements), bitorder="little")
        before = np.zeros(len(hits) + 1, np.min_scalar_type(len(hits)))
        np.cumsum(hits, dtype=before.dtype, out=before[1:])
        ends = np.cumsum(pc.list_value_length(column).fill_null(0).to_numpy())
        return np.packbits(np.diff(before[ends], prepend=before[:1]) > 0, bitorder="little")

    def _flagged(self, bits: Array, length: int) -> Array:
        import pyarrow as pa

        flags = pa.Array.from_buffers(pa.bool_(), length, [None, pa.py_buffer(bits)])
        if isinstance(at := self._positions, range) and at.step == 1:
            known = flags[at.start : at.stop]
        else:
            known = flags.take(self._numbers[: np.searchsorted(at, length)])
        return _bits(pa.chunked_array([known, pa.nulls(len(at) - len(known), pa.bool_())]))


def _n_bytes(n_bits: int) -> int:
    return (n_bits + 7) // 8


def _bits(flags: Any) -> Array:
    """Which of some Arrow booleans are true, and not null."""
    import pyarrow as pa

    flags = pa.concat_arrays(getattr(flags, "chunks", [flags]))  # One chunk, with no offset.
    valid, values = (
        b and np.frombuffer(b, np.uint8, _n_bytes(len(flags))) for b in flags.buffers()
    )
    return values & valid if flags.null_count else values.copy()


def _among(column: Any, values: Any, negated: bool) -> Array:
    import pyarrow as pa
    import pyarrow.compute as pc

    if not len(values):
        bits = np.zeros(_n_bytes(len(column)), np.uint8)
    elif len(values) <= (_FEW_NUMBERS if pa.types.is_primitive(values.type) else _FEW_TEXTS):
        bits = functools.reduce(np.bitwise_or, (_compared(column, "equal", v) for v in values))
    else:
        bits = _bits(pc.is_in(column, values))
    return ~bits & _bits(column.is_valid()) if negated else bits


def _within(column: Any, bounds: tuple[tuple[str, Any], ...]) -> Array:
    bits = _bits(column.is_valid())
    for operator, bound in bounds:
        bits &= _compared(column, _KERNELS[operator], bound)
    return bits


def _compared(column: Any, kernel: str, value: Any) -> Array:
    """NumPy has kernels of the same names, which for plain numbers are over twice as quick."""
    import pyarrow as pa
    import pyarrow.compute as pc

    is_number = pa.types.is_integer(column.type) or pa.types.is_floating(column.type)
    if is_number and value.type == column.type and not column.null_count:
        flags = getattr(np, kernel)(column.to_numpy(), value.as_py())
        return np.packbits(flags, bitorder="little")
    return _bits(pc.call_function(kernel, [column, value]))
