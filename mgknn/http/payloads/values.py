"""The kinds of value that filters tell apart, and the tests that a layout of columns offers."""

from __future__ import annotations

import re
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import Any, Protocol

from mgknn import arrow
from mgknn.filters.tree import Filter
from mgknn.http.payloads.keys import Path

#: A text that reads as a date is a `TIME` too, in microseconds. All else that JSON has is a `MARK`.
TEXT, INTEGER, FLOAT, TIME, MARK = "text", "integer", "float", "time", "mark"
#: Only an array within an array gets its mark. Any other is known by its elements.
FALSE, TRUE, OBJECT, ARRAY, NULL = range(5)
LEAST, GREATEST = -(2**63), 2**63 - 1

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_TIME = re.compile(
    r"\s*(\d{4})-(\d\d?)-(\d\d?)(?:[Tt ](\d\d?):(\d\d?)(?::(\d\d?)(?:\.(\d+))?"
    r"(?: ?(?:[Zz]|UTC|([+-])(\d\d)(?::?(\d\d))?))?)?)?",
    re.ASCII,
)


def real(number: float) -> float:
    """An integer that is too large becomes infinite."""
    return number if isinstance(number, float) else float(str(number))


def microseconds(text: str) -> int | None:
    """Since 1970, if it is a date or a time. One with no zone is in UTC."""
    if not (found := _TIME.fullmatch(text)):
        return None
    *fields, fraction, sign, hours, minutes = found.groups("0")
    try:
        year, month, day, hour, minute, second = map(int, fields)
        since = datetime(year, month, day, hour, minute, second, tzinfo=UTC) - _EPOCH
    except ValueError:
        return None
    ahead = timedelta(hours=int(hours), minutes=int(minutes)) * (-1 if sign == "-" else 1)
    return (since - ahead) // timedelta(microseconds=1) + int(fraction[:6].ljust(6, "0"))


class Layout(Protocol):
    """How an index holds payloads. Each test passes a row if any value of `kind` at `path` does."""

    @property
    def columns(self) -> Sequence[str]:
        """Those that `payloads` needs."""

    def payloads(self, table: arrow.Table) -> arrow.Table:
        """An Arrow array of JSON objects."""

    def has(self, path: Path, kind: str) -> Filter: ...

    def among(self, path: Path, kind: str, values: Sequence[Any], negated: bool) -> Filter: ...

    def between(self, path: Path, kind: str, low: float, high: float) -> Filter:
        """Both ends count. They are integers unless the kind is `FLOAT`."""
