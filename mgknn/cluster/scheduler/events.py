"""Telling of retries, evictions, kills and repairs."""

from __future__ import annotations

import logging
import time
from collections import Counter
from collections.abc import Iterable
from typing import Any

from mgknn.cluster.scheduler.entry import Entry

logger = logging.getLogger("mgknn")


class Events:
    """Owns the events in each entry, and the count of each action."""

    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self.counts: Counter[str] = Counter()

    def record(self, action: str, message: str, entries: Iterable[Entry]) -> None:
        """One log line, one Dask event, and an entry in the status of the indexes it concerns."""
        event, concerned = {"time": time.time(), "action": action, "message": message}, [*entries]
        if concerned:
            level = logging.INFO if action in ("repair", "cache", "writer") else logging.WARNING
            logger.log(level, "mgknn: %s", message)
            self._scheduler.log_event("mgknn", event)
            self.counts[action] += 1
        for entry in concerned:
            entry.events.append(event)
