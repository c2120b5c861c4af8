"""How a worker tells a caller that what it has looked up is out of date."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping
from dataclasses import replace

from mgknn.cluster.protocol.faults import Fault, Kind
from mgknn.cluster.protocol.messages import Batch, Orders


class Fence:
    """Owns what the catalog last said of the routes and the names."""

    def __init__(self) -> None:
        self._routes: Mapping[str, int] = {}
        self.epoch, self._lease = 0, 0.0

    def note(self, orders: Orders, until: float) -> None:
        """A publish waits until this worker has heard of it, or else until `until` has passed."""
        self._routes, self.epoch, self._lease = orders.routes, orders.epoch, until

    @property
    def in_touch(self) -> bool:
        """Whether the catalog would wait for this worker before it appoints another writer."""
        return time.monotonic() <= self._lease

    def admit(self, batch: Batch) -> Batch:
        """Returns it without what has been checked, so that it can be joined with any other."""
        if batch.epoch is not None and (batch.epoch < self.epoch or not self.in_touch):
            raise Fault(Kind.RENAMED)
        if batch.route < self._routes.get(batch.spec.id, 0):
            raise Fault(Kind.REROUTED)
        return replace(batch, route=math.inf, epoch=None)
