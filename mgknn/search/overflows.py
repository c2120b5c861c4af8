"""How many queries each screen has passed on to a slower one, since this process began."""

from __future__ import annotations

import threading
from collections import Counter

_counts: Counter[str] = Counter()
_lock = threading.Lock()


def count(screen: str, queries: int) -> None:
    with _lock:
        _counts[screen] += queries


def totals() -> dict[str, int]:
    with _lock:
        return dict(_counts)
