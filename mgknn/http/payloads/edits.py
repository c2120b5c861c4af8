"""Changes to payloads. The index's writer applies one to the matching rows, as a single write."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

from mgknn import arrow
from mgknn.http import limits
from mgknn.http.payloads import derived, keys
from mgknn.http.payloads.keys import Path


@dataclass(frozen=True)
class Edit:
    """Each field is a step, in this order."""

    #: JSON that replaces the payload.
    replacement: str | None = None
    removed: tuple[Path, ...] = ()
    #: JSON that is merged into whatever is at `key`.
    patch: str | None = None
    key: Path = ()

    def __call__(self, table: arrow.Table) -> arrow.Table:
        if self.replacement is None:
            texts = self._edited(derived.Derived(True).payloads(table).to_pylist())
            return derived.table(texts, table.column_names, sys.maxsize)
        _check_growth(len(table) * len(self.replacement))
        one = derived.table([self.replacement], table.column_names, sys.maxsize)
        return one.take(np.zeros(len(table), np.int64))

    def _edited(self, texts: list[str]) -> list[str]:
        size, merges = len(self.patch or "") + len(repr(self.key)), 0
        patch: dict[str, Any] = keys.load(self.patch or "{}")
        n_values = _count(patch)

        def counted() -> dict[str, Any]:
            nonlocal merges
            _check_growth(size * (merges := merges + 1))
            limits.check(n_values * merges, limits.ADDED_VALUES, "values added to payloads at once")
            return patch

        def edited(text: str) -> str:
            payload = keys.load(text)
            for path in self.removed:
                keys.remove(payload, path)
            return keys.dump(keys.merge(payload, self.key, counted) if self.patch else payload)

        return [*map(edited, texts)]


def _count(value: Any) -> int:
    if isinstance(value, dict | list):
        return 1 + sum(map(_count, value.values() if isinstance(value, dict) else value))
    return 1


def _check_growth(n_bytes: int) -> None:
    limits.check(n_bytes, limits.PAYLOAD_BYTES, "bytes added to payloads at once")
