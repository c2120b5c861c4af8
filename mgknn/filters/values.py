"""A user's value in the type of the column that it is compared with, without changing an answer.

Arrow would cast both sides to a common type, which may hold neither.
"""

from __future__ import annotations

import contextlib
import datetime
import math
import re
import reprlib
from decimal import Decimal
from fractions import Fraction
from typing import Any

import numpy as np

from mgknn.inputs.cells import kind_of, plain
from mgknn.inputs.ids import limits

_SECONDS = {"D": Fraction(86_400)} | {
    unit: Fraction(1, 1000**i) for i, unit in enumerate(["s", "ms", "us", "ns", "ps", "fs", "as"])
}
_EPOCH = datetime.datetime(1970, 1, 1)


class Scale:
    """The values that a column, or each element of its lists, can hold."""

    def __init__(self, column: str, kind: Any) -> None:
        import pyarrow as pa

        self._column, self.type, self._holds = column, kind, kind_of(kind)
        self._float = np.dtype(f"f{kind.byte_width}").type if pa.types.is_floating(kind) else None
        self._counted = pa.types.is_integer(kind) or pa.types.is_temporal(kind)

    def equal(self, values: list[Any]) -> Any:
        """An Arrow array of those of the values that the type holds."""
        import pyarrow as pa

        points = [*map(self._point, values)]
        if self._float:
            points = [point for point in points if self._rounded(point) == point]
            return pa.array(map(float, points), self.type)
        if self._counted:
            least, most = limits(self.type)
            points = [int(point) for point in points if least <= point <= most and not point % 1]
        return pa.array(points, self.type)

    def bound(self, operator: str, value: Any) -> tuple[str, Any]:
        """An operator and an Arrow scalar that pass the same values of the type."""
        import pyarrow as pa

        near = point = self._point(value)
        if self._float:
            near = self._rounded(point)
        elif self._counted:
            least, most = limits(self.type)
            near = math.floor(min(max(point, least), most))
        if near != point:  # No value of the type lies between the two.
            below, above = ("<=", ">") if near < point else ("<", ">=")
            operator = below if "<" in operator else above
        return operator, pa.scalar(near, self.type)

    def _rounded(self, number: Any) -> float:
        assert self._float
        try:
            with np.errstate(over="ignore"):
                return float(self._float(number))
        except OverflowError:
            return math.inf if number > 0 else -math.inf

    def _point(self, given: Any) -> Any:
        """Something that Python compares exactly. For a time, it is a count of the type's units."""
        value = plain(given)
        match self._holds:
            case "text" if isinstance(value, str) and not re.search("[\ud800-\udfff]", value):
                return value
            case "booleans" if isinstance(value, bool):
                return value
            case "numbers" if isinstance(value, int | Fraction) and not isinstance(value, bool):
                return value
            case "numbers" if isinstance(value, float | Decimal) and value == value:
                # As it would be if it were written, so that 0.1 finds the rows written as 0.1.
                if self._float and math.isfinite(rounded := self._rounded(value)):
                    return rounded
                return Fraction(value) if abs(value) != math.inf else float(value)
            case "text" | "booleans" | "numbers":
                pass
            case _:
                with contextlib.suppress(ValueError):
                    seconds, zoned = _seconds(value, of_day=self._holds == "times")
                    if zoned == bool(getattr(self.type, "tz", None)):
                        return seconds / _SECONDS[getattr(self.type, "unit", "D")]
        raise ValueError(
            f"The column {self._column!r} holds {self._holds} ({self.type}), which cannot be "
            f"compared with {reprlib.repr(given)}, of the type {type(given).__name__}."
        )


def _seconds(value: Any, *, of_day: bool) -> tuple[Fraction, bool]:
    """Since 1970 or since midnight, and whether the value has a time zone."""
    if isinstance(value, np.datetime64) and not of_day:
        value = value if np.datetime_data(value.dtype)[0] in _SECONDS else value.astype("M8[s]")
        unit, step = np.datetime_data(value.dtype)
        return int(value.astype(np.int64)) * step * _SECONDS[unit], False
    finer = getattr(value, "nanosecond", 0) * _SECONDS["ns"]
    if isinstance(value, str):
        # Python drops the digits after the sixth.
        if digits := re.search(r"[.,]\d{6}(\d+)", value):
            finer = Fraction(f"0.000000{digits[1]}")
        value = (datetime.time if of_day else datetime.datetime).fromisoformat(value)
    if not isinstance(value, datetime.time if of_day else datetime.date):
        raise ValueError
    if isinstance(value, datetime.time):
        value = datetime.datetime.combine(_EPOCH, value)
    elif not isinstance(value, datetime.datetime):
        value = datetime.datetime.combine(value, datetime.time())
    offset = value.utcoffset()
    since = datetime.datetime.combine(value.date(), value.time(), None) - _EPOCH
    microseconds = (since - (offset or datetime.timedelta())) // datetime.timedelta.resolution
    return microseconds * _SECONDS["us"] + finer, offset is not None
