"""An index as the protocol sees it."""

from __future__ import annotations

import threading
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from mgknn import arrow
from mgknn.arrays import Array
from mgknn.filters.tree import Filter
from mgknn.http import conditions, models
from mgknn.http.collections.catalog import Record
from mgknn.http.ids import Ids, PlainIds
from mgknn.http.limits import Rejection
from mgknn.http.payloads.attributes import Attributes
from mgknn.http.payloads.derived import SHARED, Derived
from mgknn.http.payloads.values import Layout
from mgknn.index import Index

METRICS = {
    "Cosine": "cosine",
    "Dot": "inner_product",
    "Euclid": "euclidean",
    "Manhattan": "manhattan",
}
_DISTANCES = {metric: distance for distance, metric in METRICS.items()}
#: So many ids of a published index decide whether it is a collection.
_SAMPLE = 100


@dataclass(frozen=True)
class View:
    index: Index
    #: The name of the points' vector.
    vector: str
    ids: Ids
    layout: Layout
    cancelled: threading.Event

    @classmethod
    def fixed(cls, index: Index, target: Record | str, cancelled: threading.Event) -> View:
        """For reading an index that is fixed at one version, whose columns are therefore known."""
        schema = index._described.schema
        if isinstance(target, str):
            return cls(index, "", PlainIds(schema), Attributes(schema), cancelled)
        shared = schema is not None and SHARED in schema.names
        return cls(index, target.vector, Ids(), Derived(shared), cancelled)

    @cached_property
    def width(self) -> int:
        return self.index._described.width

    @property
    def distance(self) -> str:
        if (metric := self.index._metric.name) not in _DISTANCES:
            raise Rejection(f"The protocol has no distance for this index's metric, {metric}.")
        return _DISTANCES[metric]

    @property
    def larger_is_nearer(self) -> bool:
        return self.distance in ("Cosine", "Dot")

    def fits(self) -> bool:
        try:
            for stored in self.index._select(None, [arrow.ID], _SAMPLE)[arrow.ID].to_pylist():
                self.ids.decode(stored)
            return bool(self.distance)
        except Rejection:
            return False

    def where(self, given: models.Filter | None) -> Filter | None:
        return conditions.compiled(given, self.layout, self.ids)

    def check_vector_name(self, name: str) -> None:
        if name != self.vector:
            raise Rejection(f"This collection's one vector is {self.vector!r}, not {name[:100]!r}.")

    def check_width(self, width: int) -> None:
        if width != self.width:
            raise Rejection(f"Vector dimension error: expected dim: {self.width}, got {width}.")

    def columns(self, payload: bool, vector: bool) -> list[str]:
        if vector and self.index._described.sparse:
            raise Rejection("This index keeps sparse rows, which cannot be given as vectors.")
        payloads = self.layout.columns if payload else ()
        return [arrow.ID, arrow.POSITION, *payloads, *[arrow.VECTOR] * vector]

    def nearest(
        self, queries: Array, k: int, where: Filter | None, columns: list[str]
    ) -> tuple[Array, Array, arrow.Table]:
        """Up to `k` scores a query; their rows in a table of the points found; and that table."""
        if not (k := min(k, self.index._described.n_rows)) or not len(queries):
            shape = len(queries), 0
            return np.empty(shape), np.empty(shape, np.int64), self.index._as_table(None, columns)
        distances, positions, table = self.index._fetch(queries, k, where, columns)
        rows = np.unique(positions, return_inverse=True)[1].reshape(positions.shape)
        return 1 - distances if self.distance == "Cosine" else distances, rows, table


def as_float32(numbers: Any) -> Array:
    with np.errstate(over="ignore"):
        vectors = np.asarray(numbers, np.float32)
    if not np.isfinite(vectors).all():
        raise Rejection("A vector's numbers must be finite, and within the range of float32.")
    return vectors


def normalised(vectors: Array) -> Array:
    norms = np.sqrt(np.einsum("...i,...i", vectors, vectors, dtype=np.float64))[..., None]
    return (vectors / np.where(norms, norms, 1)).astype(vectors.dtype)
