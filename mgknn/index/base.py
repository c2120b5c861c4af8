"""What an index consists of. `Index` is this and a mixin for each of its jobs."""

from __future__ import annotations

from functools import cached_property
from numbers import Integral
from typing import Any, Self

from mgknn.errors import CLOSED
from mgknn.index.shards import Shards
from mgknn.inputs.dataset import Description
from mgknn.search.metrics import Metric
from mgknn.storage.contents import Header


class IndexBase:
    _shards: Shards
    _described: Description
    _metric: Metric
    _device: str
    _timeout: float | None
    _closed: bool = False
    # The fitted input's kind, and its column names.
    _lazy: bool
    _on_gpu: bool
    _columns: list[Any] | None

    @cached_property
    def _memo(self) -> dict[str, Any]:
        """What has been worked out from all the rows, so that they need not be read again."""
        return {}

    @classmethod
    def _around(cls, shards: Shards, header: Header, device: str, timeout: float | None) -> Self:
        self = cls.__new__(cls)
        self._shards, self._described, self._metric = shards, header.described, header.metric
        self._lazy, self._columns = header.lazy, [*(header.feature_names or ())] or None
        self._device, self._timeout, self._on_gpu = device, timeout, False
        return self

    def _header(self) -> Header:
        given = (name for name in self._columns or () if isinstance(name, str | Integral))
        names = tuple(str(name) if isinstance(name, str) else int(name) for name in given)
        # A column of embeddings does not name their features.
        named = len(names) == self._described.width
        return Header(self._metric, self._described, self._lazy, names if named else None)

    def _open(self) -> Shards:
        if self._closed:
            raise ValueError(CLOSED)
        return self._shards


def checked_count(value: object, name: str) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} does not take {type(value)} value, enter integer value")
    if int(value) < 1:
        raise ValueError(f"Expected {name} > 0. Got {value}")
    return int(value)
