"""Queries, answered together: one search for each filter, and one fetch of the points found."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence

import msgspec
import numpy as np

from mgknn.arrays import Array
from mgknn.errors import DeadlineError
from mgknn.http import limits, models
from mgknn.http.collections.view import View, as_float32, normalised
from mgknn.http.ids import canonical
from mgknn.http.limits import Rejection
from mgknn.http.points.reading import DEFAULT_LIMIT, Allowance, Rows, Shown, check_vectors, encoded

#: Searches for up to so many points cost about the same.
FEW = 32


def as_query(search: models.Search) -> models.Query:
    """From the older form."""
    fields = msgspec.structs.asdict(search)
    vector = fields.pop("vector")
    if isinstance(vector, models.NamedVector):
        return models.Query(query=vector.vector, using=vector.name, **fields)
    return models.Query(query=vector, **fields)


def _parts(query: models.Query) -> tuple[list[float] | models.Id | None, models.Mmr | None]:
    given = query.query
    return (given.nearest, given.mmr) if isinstance(given, models.Nearest) else (given, None)


def depth(query: models.Query) -> int:
    """How many of the nearest points it needs."""
    limit = query.limit or DEFAULT_LIMIT
    if mmr := _parts(query)[1]:
        return mmr.candidates_limit or limit
    return limit + (query.offset or 0)


def needs_vectors(query: models.Query) -> bool:
    return bool(query.with_vector or _parts(query)[1])


def likeness(query: models.Query) -> Hashable:
    """Queries that agree in this are searched as one batch."""
    size = (max(depth(query), FEW) - 1).bit_length()
    return msgspec.json.encode(query.filter), size, needs_vectors(query)


class _Search:
    """One query on its way."""

    def __init__(self, view: View, query: models.Query) -> None:
        self.query, self.shown, self.depth = query, Shown(view, query, False), depth(query)
        given, self.mmr = _parts(query)
        most = limits.MMR_CANDIDATES if self.mmr else limits.POINTS
        limits.check(self.depth, most, "candidates" if self.mmr else "points in offset and limit")
        #: The point that it starts from, which is left out of its result.
        self.origin = canonical(given) if isinstance(given, int | str) else None
        self.vector = as_float32(given) if isinstance(given, list) else None
        if given is not None:
            view.check_vector_name(query.using or "")
        elif query.score_threshold is not None:
            raise Rejection("score_threshold needs a query.")
        if self.vector is not None:
            view.check_width(len(self.vector))

    def points(
        self, view: View, rows: Rows, scores: Array, at: Array, left: Allowance
    ) -> msgspec.Raw:
        """From its `scores`, and the rows that they are `at`."""
        kept = np.ones(len(at), bool)
        if self.origin is not None:
            kept[:] = [rows.ids[row] != self.origin for row in at]
        if (threshold := self.query.score_threshold) is not None:
            kept &= scores > threshold if view.larger_is_nearer else scores < threshold
        scores, at, start = (
            scores[kept][: self.depth],
            at[kept][: self.depth],
            self.query.offset or 0,
        )
        stop, order = start + (self.query.limit or DEFAULT_LIMIT), np.arange(len(at))
        if self.mmr and len(at):
            order = _diversified(view, scores, rows.vectors[at], self.mmr, stop)
        points = rows.points(at[order[start:stop]].tolist(), self.shown, left)
        for point, score in zip(points, scores[order[start:stop]].tolist(), strict=True):
            point["version"], point["score"] = 0, score
        return encoded(points)


def _diversified(view: View, scores: Array, vectors: Array, mmr: models.Mmr, count: int) -> Array:
    """By maximal marginal relevance. Qdrant takes Euclid's distance squared here."""
    diversity, distance = 0.5 if mmr.diversity is None else mmr.diversity, view.distance
    power, vectors = 2 if distance == "Euclid" else 1, vectors.astype(np.float64)
    vectors = normalised(vectors) if distance == "Cosine" else vectors
    relevance = scores if view.larger_is_nearer else -(scores**power)
    chosen, likeness = [0], np.full(len(scores), -np.inf)
    while len(chosen) < min(count, len(scores)):
        if view.cancelled.is_set():
            raise DeadlineError("The request was cancelled.")
        last = vectors[chosen[-1]]
        similar = (
            vectors @ last if view.larger_is_nearer else -(abs(vectors - last) ** power).sum(1)
        )
        likeness = np.maximum(likeness, similar)
        merit = (1 - diversity) * relevance - diversity * likeness
        merit[chosen] = -np.inf
        chosen.append(int(merit.argmax()))
    return np.array(chosen)


def _start_from_points(view: View, searches: list[_Search]) -> None:
    """Give each search by id its vector."""
    if not (ids := [each.origin for each in searches if each.origin is not None]):
        return
    rows = Rows.passing(view, view.ids.among(ids), payload=False, vector=True)
    at = {found: row for row, found in enumerate(rows.ids)}
    for search in searches:
        if search.origin is not None:
            if search.origin not in at:
                raise Rejection(f"Not found: no point with id {search.origin}.", 404)
            search.vector = rows.vectors[at[search.origin]]


def _batches(searches: list[_Search]) -> list[list[_Search]]:
    """One with no query goes alone."""
    alike: dict[Hashable, list[_Search]] = defaultdict(list)
    for search in searches:
        alike[search if search.query.query is None else likeness(search.query)].append(search)
    return [*alike.values()]


def _answers(view: View, batch: list[_Search], left: Allowance) -> list[msgspec.Raw]:
    first, payload = batch[0], any(each.shown.payload for each in batch)
    where, vector = view.where(first.query.filter), needs_vectors(first.query)
    if first.vector is None:  # With no query, the points go by id.
        rows = Rows.passing(view, where, payload, vector, first.depth)
        count = len(rows.table)
        return [first.points(view, rows, np.ones(count), np.arange(count), left)]
    k = max(each.depth + (each.origin is not None) for each in batch)
    queries = np.array([each.vector for each in batch])
    *found, table = view.nearest(queries, k, where, view.columns(payload, vector))
    rows = Rows(view, table)
    return [
        s.points(view, rows, scores, at, left) for s, scores, at in zip(batch, *found, strict=True)
    ]


def answer(view: View, queries: Sequence[models.Query]) -> list[msgspec.Raw]:
    """For each query, its points as JSON."""
    batches, left = _batches(searches := [_Search(view, q) for q in queries]), Allowance()
    limits.check(sum(each.depth for each in searches), limits.HITS, "points in a reply")
    with_vectors = (batch for batch in batches if needs_vectors(batch[0].query))
    n_vectors = sum(len(batch) * max(each.depth for each in batch) for batch in with_vectors)
    check_vectors(view, n_vectors + sum(each.origin is not None for each in searches))
    _start_from_points(view, searches)
    replies: dict[_Search, msgspec.Raw] = {}
    for batch in batches:
        replies.update(zip(batch, _answers(view, batch, left), strict=True))
    return [replies[search] for search in searches]


def answer_each(
    view: View, queries: Sequence[models.Query], held: int = 0
) -> list[msgspec.Raw | Rejection]:
    """The queries of different clients: a bad one fails alone.

    The earlier replies of their batch have `held` bytes, which stay until the last is made.
    """
    if held > limits.PAYLOAD_BYTES:
        message = "Too many large replies are under way. Try again shortly."
        return [Rejection(message, 429) for _ in queries]
    try:
        return [*answer(view, queries)]
    except Rejection as rejection:
        if len(queries) == 1:
            return [rejection.with_traceback(None)]
    first = answer_each(view, queries[: len(queries) // 2], held)
    held += sum(len(reply) for reply in first if isinstance(reply, msgspec.Raw))
    return first + answer_each(view, queries[len(first) :], held)
