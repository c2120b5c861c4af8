"""Which of a block's rows may be returned, and what their positions are."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable
from typing import Any, TypeVar, cast
from weakref import WeakKeyDictionary

import numpy as np

from mgknn.arrays import Array

T = TypeVar("T")


class _Source:
    """Owns what is made from it, which has an `nbytes` and never refers back to it."""

    def __init__(self) -> None:
        self._derived: WeakKeyDictionary[object, Any] = WeakKeyDictionary()
        self._lock = threading.Lock()

    def find(self, user: object) -> Any:
        return self._derived.get(user)

    def derived(self, user: object, make: Callable[[], T]) -> T:
        """What `make` gives, kept while `user` lives. Threads that race may each call it."""
        if (kept := self.find(user)) is None:
            made = make()
            with self._lock:
                kept = self._derived.setdefault(user, made)
        return cast(T, kept)

    @property
    def nbytes(self) -> int:
        with self._lock:
            return sum(each.nbytes for each in self._derived.values())


class Mask(_Source):
    """One bit a row, the lowest first. It serves one searcher, from any number of threads."""

    def __init__(self, bits: Array, n_rows: int) -> None:
        super().__init__()
        self._words = np.zeros(-(-n_rows // 64), np.uint64)
        self.bits, self.n_rows = self._words.view(np.uint8)[: -(-n_rows // 8)], int(n_rows)
        self.bits[:] = bits[: len(self.bits)]
        self.bits[-1:] &= 0xFF >> (-n_rows % 8)
        self.count = int(np.bitwise_count(self._words).sum())
        self._paid = 0.0

    def __getitem__(self, rows: slice) -> Mask:
        start, stop, _ = rows.indices(self.n_rows)
        flags = _flags(self.bits[start // 8 : -(-stop // 8)])[start % 8 :]
        return Mask(np.packbits(flags, bitorder="little"), stop - start)

    @property
    def nbytes(self) -> int:
        return self._words.nbytes + super().nbytes

    def rows(self) -> Array:
        """Those that pass, ascending."""
        if self.count > len(self._words):
            return np.flatnonzero(_flags(self.bits))
        words = np.flatnonzero(self._words != 0)
        bits = np.flatnonzero(_flags(self._words[words].view(np.uint8)))
        return words[bits >> 6] * 64 + (bits & 63)

    def passes(self, rows: Array) -> Array:
        return (self.bits[rows >> 3] >> (rows & 7) & 1).astype(bool)

    def pay(self, share: float) -> bool:
        """Towards a copy of the passing rows. True for the one caller who is to make it."""
        with self._lock:
            due = self._paid + share >= 1
            self._paid = -math.inf if due else self._paid + share
        return due

    def pay_again(self) -> None:
        self._paid = 0.0


class Positions(_Source):
    """Of a block's rows: ascending int64, on the host."""

    def __init__(self, array: Array) -> None:
        super().__init__()
        self.array = array

    @property
    def nbytes(self) -> int:
        return int(self.array.nbytes) + super().nbytes


def _flags(bits: Array) -> Array:
    return np.unpackbits(bits, bitorder="little").view(bool)
