"""The attributes of a published index, shown and filtered as payloads. A null is a missing key."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np
import pyarrow as pa

from mgknn import arrow
from mgknn.filters.tree import Filter, OneOf, Or, Range
from mgknn.http.limits import Rejection
from mgknn.http.payloads.keys import Path
from mgknn.http.payloads.values import FALSE, FLOAT, GREATEST, INTEGER, MARK, TEXT, TIME, TRUE

_NOTHING = Or(())
_MICROSECONDS = {"day": "864e8", "s": "1e6", "ms": "1e3", "us": "1", "ns": "1e-3"}


def _kinds(held: Any) -> tuple[str, ...]:
    if pa.types.is_null(held):
        return ()
    if pa.types.is_timestamp(held) or pa.types.is_date(held):
        return TEXT, TIME
    if pa.types.is_integer(held):
        return (INTEGER,)
    return (FLOAT if pa.types.is_floating(held) else MARK if held == pa.bool_() else TEXT,)


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return [_plain(each) for each in value if each is not None]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value.isoformat() if hasattr(value, "isoformat") else value


def _counts(held: Any, low: float, high: float) -> tuple[int, int]:
    """A range of integers or of microseconds in a column's own unit, within what it can hold."""
    if pa.types.is_integer(held):
        unit, ends = Fraction(1), np.iinfo(str(held))
    else:
        unit = Fraction(
            _MICROSECONDS["day" if held == pa.date32() else getattr(held, "unit", "ms")]
        )
        ends = np.iinfo(f"i{held.byte_width}")
    least, most = math.ceil(Fraction(low) / unit), math.floor(Fraction(high) / unit)
    return max(least, ends.min), min(most, ends.max)


class Attributes:
    """The `Layout` of an index that this service did not write."""

    def __init__(self, schema: Any) -> None:
        self._types = {
            each.name: each.type for each in schema or () if each.name not in arrow.RESERVED
        }
        self.columns = list(self._types)

    def payloads(self, table: arrow.Table) -> arrow.Table:
        rows = table.select(self.columns).to_pylist() or [{}] * len(table)
        present = ({k: _plain(v) for k, v in row.items() if v is not None} for row in rows)
        return pa.array([json.dumps(row, default=str) for row in present], pa.string())

    def _find(self, path: Path, kind: str) -> tuple[str, Any] | None:
        """The column with values of that kind at the path, and their type."""
        name, *rest = path
        held = self._types.get(str(name))
        if held is None or rest != [...] * hasattr(held, "value_type"):
            return None
        held = getattr(held, "value_type", held)
        return (str(name), held) if kind in _kinds(held) else None

    def has(self, path: Path, kind: str) -> Filter:
        found = self._find(path, kind)
        return Range(found[0], ()) if found else _NOTHING

    def among(self, path: Path, kind: str, values: Sequence[Any], negated: bool) -> Filter:
        if not (found := self._find(path, kind)):
            return _NOTHING
        name, held = found
        if pa.types.is_temporal(held):
            raise Rejection(f"match is not supported on the times in {name!r}. Use range.")
        if kind == MARK:
            values = [value == TRUE for value in values if value in (FALSE, TRUE)]
        elif kind == INTEGER:
            least, most = _counts(held, -(2**64), 2**64)
            values = [value for value in values if least <= value <= most]
        return OneOf(name, pa.array(values, held), negated)

    def between(self, path: Path, kind: str, low: float, high: float) -> Filter:
        if not (found := self._find(path, kind)):
            if kind == TIME and self._find(path, TEXT):
                raise Rejection(f"A range of times on the texts in {path[0]!r} is not supported.")
            return _NOTHING
        name, held = found
        if kind == INTEGER and high == GREATEST:  # No bound, and uint64 goes further.
            high = 2**64
        low, high = (low, high) if kind == FLOAT else _counts(held, low, high)
        if low > high:
            return _NOTHING
        held = pa.float64() if kind == FLOAT else held
        return Range(name, ((">=", pa.scalar(low, held)), ("<=", pa.scalar(high, held))))
