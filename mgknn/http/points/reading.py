"""Points as replies show them, and the requests that fetch them without searching."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

import msgspec
import numpy as np

from mgknn import arrow
from mgknn.arrays import Array
from mgknn.filters.tree import And, Filter
from mgknn.http import limits, models
from mgknn.http.collections.view import View
from mgknn.http.conditions import joined
from mgknn.http.ids import canonical
from mgknn.http.limits import Rejection
from mgknn.http.payloads import keys

DEFAULT_LIMIT = 10


class Shown:
    """What a request wants of each point."""

    def __init__(self, view: View, asked: models.Reading, payload_by_default: bool) -> None:
        payload, vector = asked.with_payload, asked.with_vector
        if isinstance(payload, list):
            payload = models.PayloadSelector(include=payload)
        self.select: Callable[[str], str] = str
        if isinstance(payload, models.PayloadSelector):
            if (keep := payload.include is not None) == (payload.exclude is not None):
                raise Rejection("with_payload takes exactly one of include and exclude.")
            self.select = keys.selector(payload.include or payload.exclude or (), keep)
        for name in vector if isinstance(vector, list) else ():
            view.check_vector_name(name)
        self.payload = payload_by_default if payload is None else bool(payload)
        self.vector = bool(vector)


class Allowance:
    """What is left of the limits on one reply."""

    def __init__(self) -> None:
        self._bytes = 0

    def spend(self, payload: str) -> None:
        self._bytes += len(payload)
        limits.check(self._bytes, limits.PAYLOAD_BYTES, "bytes of payloads in a reply")


class Rows:
    """Points that were fetched at once."""

    def __init__(self, view: View, table: arrow.Table) -> None:
        self._view, self.table = view, table

    @classmethod
    def passing(
        cls, view: View, where: Filter | None, payload: bool, vector: bool, limit: int | None = None
    ) -> Rows:
        return cls(view, view.index._select(where, view.columns(payload, vector), limit))

    @cached_property
    def ids(self) -> list[models.Id]:
        return [*map(self._view.ids.decode, self.table[arrow.ID].to_pylist())]

    @cached_property
    def payloads(self) -> list[str]:
        texts: list[str] = self._view.layout.payloads(self.table).to_pylist()
        return texts

    @cached_property
    def vectors(self) -> Array:
        flat = self.table[arrow.VECTOR].combine_chunks().flatten().to_numpy()
        return np.asarray(flat, np.result_type(flat, np.float32)).reshape(-1, self._view.width)

    def points(self, rows: Iterable[int], shown: Shown, left: Allowance) -> list[dict[str, Any]]:
        points = []
        for row in rows:
            point: dict[str, Any] = {"id": self.ids[row], "payload": None, "vector": None}
            if shown.payload:
                left.spend(self.payloads[row])
                point["payload"] = msgspec.Raw(shown.select(self.payloads[row]))
            if shown.vector:
                name, vector = self._view.vector, self.vectors[row].tolist()
                point["vector"] = {name: vector} if name else vector
            points.append(point)
        return points


def encoded(result: object) -> msgspec.Raw:
    """So that the event loop has only to copy it."""
    return msgspec.Raw(msgspec.json.encode(result))


def check_vectors(view: View, count: int) -> None:
    limits.check(count * view.width, limits.ELEMENTS, "elements of vectors to fetch")


def retrieve(view: View, asked: models.Retrieve) -> list[dict[str, Any]]:
    shown, ids = Shown(view, asked, True), dict.fromkeys(map(canonical, asked.ids))
    check_vectors(view, len(ids) * shown.vector)
    rows = Rows.passing(view, view.ids.among(ids), shown.payload, shown.vector)
    at = {found: row for row, found in enumerate(rows.ids)}
    return rows.points((at[each] for each in ids if each in at), shown, Allowance())


def scroll(view: View, asked: models.Scroll) -> msgspec.Raw:
    shown, limit = Shown(view, asked, True), asked.limit or DEFAULT_LIMIT
    check_vectors(view, limit * shown.vector)
    start = None if asked.offset is None else view.ids.starting_at(asked.offset)
    tests = [*filter(None, [view.where(asked.filter), start])]
    where = joined(And, tests) if tests else None
    rows = Rows.passing(view, where, shown.payload, shown.vector, limit + 1)
    points = rows.points(range(len(rows.ids))[:limit], shown, Allowance())
    return encoded({"points": points, "next_page_offset": next(iter(rows.ids[limit:]), None)})
