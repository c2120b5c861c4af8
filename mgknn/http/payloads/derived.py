"""The columns of a collection: each payload's JSON, and typed columns derived from it.

A kind of value at a path gets a column of its own, such as ``integer.sizes[]``, while the index has
room. Otherwise it becomes a term in one shared column: that name, and a code that sorts as the
value does. Filters test both, so writers need not agree, and any number of keys can be searched.
"""

from __future__ import annotations

import functools
import hashlib
import json
import re
import struct
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import repeat
from typing import Any

import pyarrow as pa

from mgknn import arrow
from mgknn.filters.tree import Filter, OneOf, Or, Range
from mgknn.http import limits
from mgknn.http.limits import Rejection
from mgknn.http.payloads import values
from mgknn.http.payloads.keys import Path, Step
from mgknn.http.payloads.values import FLOAT, INTEGER, MARK, TEXT, TIME

PAYLOAD, SHARED = "payload", "terms"
#: Any path gets a column until there are so many; then, up to twice that, only a common one does.
OPEN_COLUMNS = 64
_COMMON = 1 / 8
_TYPES = {
    TEXT: pa.string(),
    INTEGER: pa.int64(),
    FLOAT: pa.float64(),
    TIME: pa.timestamp("us", "UTC"),
    MARK: pa.int8(),
}
_decode = json.JSONDecoder().raw_decode
_PLAIN = re.compile(r"[\w-]+")


def _short(text: str) -> str:
    """Only equality is asked of a text, so a long one need not be stored twice."""
    return text if len(text) < 64 else hashlib.sha256(text.encode()).hexdigest()


def _below(place: str, step: Step) -> str:
    """A path's name. One that crosses an array has brackets, and its column holds lists."""
    if not isinstance(step, str):
        return f"{place}[]"
    name = f"{place}.{step if _PLAIN.fullmatch(step) else json.dumps(step)}"
    return name if len(name) < 64 else f":{'[]' * ('[]' in name)}{_short(name)}"


def _term(name: str, kind: str, value: Any) -> str:
    if kind == TEXT:
        return f"{name} {value}"
    if kind == FLOAT:
        (bits,) = struct.unpack("<q", struct.pack("<d", value + 0.0))
        value = bits if bits >= 0 else bits ^ values.GREATEST
    return f"{name} {value - values.LEAST:016x}"


class _Walk:
    """The values of some payloads, by kind and path, and then by row."""

    def __init__(self, most_values: int) -> None:
        self.found: dict[tuple[str, str], dict[int, list[Any]]] = defaultdict(dict)
        self._below, self._count, self._most = functools.lru_cache(1024)(_below), 0, most_values

    def add(self, row: int, place: str, parent: dict[str, Any] | list[Any], depth: int) -> None:
        limits.check(depth, limits.DEPTH, "levels in a payload")
        self._count += len(parent)
        limits.check(self._count, self._most, "values in the payloads")
        found, below = self.found, self._below
        value: Any
        for step, value in parent.items() if type(parent) is dict else zip(repeat(...), parent):
            here, given = below(place, step), type(value)
            if given is str:
                if (time := values.microseconds(value)) is not None:
                    found[TIME, here].setdefault(row, []).append(time)
                kind, value = TEXT, _short(value)
            elif given is int and values.LEAST <= value <= values.GREATEST:
                kind = INTEGER
            elif given is float or given is int:
                kind, value = FLOAT, values.real(value)
            elif given is dict or given is list:
                self.add(row, here, value, depth + 1)
                if given is list and step is not ...:
                    continue
                kind, value = MARK, values.ARRAY if given is list else values.OBJECT
            else:
                kind, value = MARK, values.NULL if value is None else int(value)
            found[kind, here].setdefault(row, []).append(value)


def table(texts: Sequence[str], known: Collection[str], most_values: int) -> arrow.Table:
    """The attributes for these payloads, in an index that has the columns `known`."""
    walk, rows = _Walk(most_values), range(len(texts))
    for row, text in enumerate(texts):
        if not isinstance(payload := _decode(text)[0], dict):
            raise Rejection("A payload must be a JSON object.")
        walk.add(row, "", payload, 1)
    columns, terms = {PAYLOAD: pa.array(texts, pa.string())}, defaultdict[int, list[str]](list)
    n_columns = len(known)
    for (kind, place), found in sorted(walk.found.items(), key=lambda each: -len(each[1])):
        room = OPEN_COLUMNS * (2 if len(found) >= _COMMON * len(rows) else 1)
        if (name := kind + place) not in known and n_columns >= room:
            for row, some in found.items():
                terms[row] += {_term(name, kind, value): None for value in some}
            continue
        n_columns += name not in known
        if "[]" in place:
            columns[name] = pa.array([found.get(row) for row in rows], pa.list_(_TYPES[kind]))
        else:
            columns[name] = pa.array([found.get(row, (None,))[0] for row in rows], _TYPES[kind])
    if terms:
        columns[SHARED] = pa.array([terms.get(row) for row in rows], pa.list_(pa.string()))
    return pa.table(columns)


@dataclass(frozen=True)
class Derived:
    """The `Layout` of a collection."""

    #: Whether the shared column can have terms.
    shared: bool
    columns = (PAYLOAD,)

    def payloads(self, table: arrow.Table) -> arrow.Table:
        column = table[PAYLOAD]  # Rows that were written from Python have none.
        return column.cast(pa.string()).fill_null("{}") if column.null_count else column

    def has(self, path: Path, kind: str) -> Filter:
        name = _name(path, kind)
        return Or((Range(name, ()), *self._terms(">=", f"{name} ", "<", f"{name}!")))

    def among(self, path: Path, kind: str, values: Sequence[Any], negated: bool) -> Filter:
        name, stored = _name(path, kind), [*map(_short, values)] if kind == TEXT else values
        tests: list[Filter] = [OneOf(name, pa.array(stored, _TYPES[kind]), negated)]
        terms = sorted({_term(name, kind, value) for value in stored}) if self.shared else []
        if negated:  # The terms of other paths must not pass, so each gap is a range.
            ends = [(">=", f"{name} "), *((">", term) for term in terms)]
            for start, stop in zip(ends, [*terms, f"{name}!"], strict=True):
                tests += self._terms(*start, "<", stop)
        elif terms:
            tests.append(OneOf(SHARED, pa.array(terms, pa.string())))
        return Or(tuple(tests))

    def between(self, path: Path, kind: str, low: float, high: float) -> Filter:
        name, held = _name(path, kind), _TYPES[kind]
        own = Range(name, ((">=", pa.scalar(low, held)), ("<=", pa.scalar(high, held))))
        return Or((own, *self._terms(">=", _term(name, kind, low), "<=", _term(name, kind, high))))

    def _terms(self, after: str, start: str, before: str, stop: str) -> list[Filter]:
        if not self.shared:
            return []
        return [Range(SHARED, ((after, pa.scalar(start)), (before, pa.scalar(stop))))]


def _name(path: Path, kind: str) -> str:
    return kind + functools.reduce(_below, path, "")
