"""Qdrant's filters, compiled to the index's own tree."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

from mgknn.filters.tree import And, Filter, Not, Or
from mgknn.http import limits, models
from mgknn.http.ids import Ids
from mgknn.http.limits import Rejection
from mgknn.http.payloads import keys, values
from mgknn.http.payloads.keys import Path
from mgknn.http.payloads.values import FLOAT, INTEGER, MARK, TEXT, TIME, Layout


def joined(kind: type[And | Or], parts: Iterable[Filter]) -> Filter:
    """As flat as it can be, since the index looks ids up only near the top."""
    flat = [each for part in parts for each in (part.parts if isinstance(part, kind) else [part])]
    return flat[0] if len(flat) == 1 else kind(tuple(flat))


def compiled(given: models.Filter | None, layout: Layout, ids: Ids) -> Filter | None:
    """None if every row passes."""
    tree = _Compiler(layout, ids).condition(given, 0) if given else None
    return None if isinstance(tree, And) and not tree.parts else tree


def _listed(clause: list[models.Filter] | models.Filter | None) -> list[models.Filter]:
    return [clause] if isinstance(clause, models.Filter) else clause or []


def _path(key: str) -> Path:
    path = keys.parse(key)
    if any(isinstance(step, int) for step in path):
        raise Rejection(
            f"An array index in a filter, as in {key[:100]!r}, is not supported. Use []."
        )
    return path


class _Compiler:
    """A test of a key looks at the value there, and if that is an array, at its elements."""

    def __init__(self, layout: Layout, ids: Ids) -> None:
        self._layout, self._ids, self._n_conditions, self._n_values = layout, ids, 0, 0

    def _count(self, conditions: int = 0, n_values: int = 0) -> None:
        self._n_conditions += conditions
        self._n_values += n_values
        limits.check(self._n_conditions, limits.CONDITIONS, "conditions and values of except")
        limits.check(self._n_values, limits.FILTER_VALUES, "values in a filter")

    def condition(self, given: models.Filter, depth: int) -> Filter:
        limits.check(depth, limits.DEPTH, "levels in a filter")
        self._count(conditions=depth > 0)
        must, should, must_not = (
            [self.condition(each, depth + 1) for each in _listed(clause)]
            for clause in (given.must, given.should, given.must_not)
        )
        parts = [*must, *map(Not, must_not), *([joined(Or, should)] if should else [])]
        return joined(And, parts + self._tests(given))

    def _tests(self, given: models.Filter) -> list[Filter]:
        parts = []
        if isinstance(given.has_id, list):
            self._count(n_values=len(given.has_id))
            parts.append(self._ids.among(given.has_id))
        if isinstance(given.is_empty, models.Key):
            parts.append(self._is_empty(_path(given.is_empty.key)))
        if isinstance(given.is_null, models.Key):
            parts.append(self._is_null(_path(given.is_null.key)))
        asked = given.match, given.range, given.is_empty, given.is_null
        n_tests = sum(isinstance(each, models.Match | models.Range | bool) for each in asked)
        if n_tests != isinstance(given.key, str):
            raise Rejection("A key goes with exactly one of match, range, is_empty and is_null.")
        if isinstance(given.key, str):
            parts.append(self._field(_path(given.key), given))
        if given.is_condition and not parts:
            raise Rejection("A condition tests nothing: its fields are null or empty.")
        return parts

    def _field(self, path: Path, given: models.Filter) -> Filter:
        if isinstance(given.match, models.Match):
            return self._match(path, given.match)
        if isinstance(given.range, models.Range):
            return self._range(path, given.range)
        test = self._is_empty(path) if isinstance(given.is_empty, bool) else self._is_null(path)
        return test if given.is_empty is True or given.is_null is True else Not(test)

    def _marked(self, path: Path, *marks: int) -> Filter:
        return self._layout.among(path, MARK, marks, False)

    def _is_null(self, path: Path) -> Filter:
        return joined(Or, (self._marked(at, values.NULL) for at in (path, (*path, ...))))

    def _is_empty(self, path: Path) -> Filter:
        here = [self._layout.has(path, kind) for kind in (TEXT, INTEGER, FLOAT)]
        inside = [self._layout.has((*path, ...), kind) for kind in (TEXT, INTEGER, FLOAT, MARK)]
        others = self._marked(path, values.FALSE, values.TRUE, values.OBJECT)
        return Not(joined(Or, [*here, others, *inside]))

    def _match(self, path: Path, match: models.Match) -> Filter:
        one = None if match.value is None else [match.value]
        given = [each for each in (one, match.any, match.except_) if each is not None]
        if len(given) != 1:
            raise Rejection("match takes exactly one of value, any and except.")
        negated, places = match.except_ is not None, (path, (*path, ...))
        self._count(negated * len(given[0]), len(given[0]))
        by_kind: dict[str, list[Any]] = {TEXT: [], INTEGER: [], MARK: []}
        for value in given[0]:
            if isinstance(value, int) and not values.LEAST <= value <= values.GREATEST:
                raise Rejection("An integer in match must fit in 64 bits, with its sign.")
            kind = TEXT if isinstance(value, str) else MARK if isinstance(value, bool) else INTEGER
            by_kind[kind].append(int(value) if kind == MARK else value)
        among, has = self._layout.among, self._layout.has
        tests = [
            among(at, k, some, negated) for at in places for k, some in by_kind.items() if some
        ]
        if negated:  # Whatever is of another kind differs too, unless it is null.
            others = [FLOAT, *(kind for kind in (TEXT, INTEGER) if not by_kind[kind])]
            marks = values.FALSE, values.TRUE, values.OBJECT
            tests += [has(at, kind) for at in places for kind in others]
            tests += [self._marked(path, *marks), self._marked(places[1], *marks, values.ARRAY)]
        return joined(Or, tests)

    def _range(self, path: Path, given: models.Range) -> Filter:
        bounds: list[Any] = [given.gt, given.gte, given.lt, given.lte]
        if any(isinstance(bound, str) for bound in bounds):
            ends = {TIME: _integer_ends(*(None if b is None else _time(b) for b in bounds))}
        else:
            ends = {INTEGER: _integer_ends(*bounds), FLOAT: _float_ends(*bounds)}
        tests = [
            self._layout.between(at, kind, low, high)
            for at in (path, (*path, ...))
            for kind, (low, high) in ends.items()
            if low <= high
        ]
        return joined(Or, tests)


def _time(bound: object) -> int:
    if not isinstance(bound, str) or (time := values.microseconds(bound)) is None:
        raise Rejection("A range takes numbers, or else times such as 2026-01-31T12:00:00Z.")
    return time


def _integer_ends(gt: Any, gte: Any, lt: Any, lte: Any) -> tuple[float, float]:
    lows = [None if gt is None else math.floor(gt) + 1, None if gte is None else math.ceil(gte)]
    highs = [None if lt is None else math.ceil(lt) - 1, None if lte is None else math.floor(lte)]
    return _tightest([*lows, values.LEAST], [*highs, values.GREATEST])


def _float_ends(*bounds: Any) -> tuple[float, float]:
    gt, gte, lt, lte = (None if bound is None else values.real(bound) for bound in bounds)
    above = None if gt is None else math.nextafter(gt, math.inf)
    below = None if lt is None else math.nextafter(lt, -math.inf)
    return _tightest([above, gte, -math.inf], [below, lte, math.inf])


def _tightest(lows: list[Any], highs: list[Any]) -> tuple[float, float]:
    return max(v for v in lows if v is not None), min(v for v in highs if v is not None)
