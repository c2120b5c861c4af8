"""Whether a caller asks for a batch to go over NCCL."""

from __future__ import annotations

import time

from mgknn.cluster.protocol.messages import Batch, Group, Route
from mgknn.cluster.protocol.transports import nccl_rule
from mgknn.search.query_types import Nearest

#: Seconds for which workers that would not form an NCCL group are not asked again.
_REST = 60.0


class NcclChoice:
    """Owns the record of the workers that have declined, for one caller of one index."""

    def __init__(self) -> None:
        self._resting_until: dict[tuple[str, ...], float] = {}
        self._waiting = self._has_waited = False

    def ranks(self, batch: Batch, group: Group, route: Route) -> tuple[str, ...]:
        """The workers to form an NCCL group of, its leader first; none if it is not worth it."""
        # For the widest it is every healthy worker, so that all indexes can use one NCCL group.
        mode, widest = batch.limits.exchange, group == route.widest
        if not (isinstance(batch.query_type, Nearest) and (widest or len(group) > 1)):
            return ()
        if batch.spec.rows.sparse:  # NCCL broadcasts only dense queries.
            return ()
        ranks = tuple(sorted({*group, *route.workers} if widest else group))
        resting = mode == "auto" and time.monotonic() < self._resting_until.get(ranks, 0)
        worth = nccl_rule.worth_asking(mode, batch.spec.device, len(batch.queries), len(ranks))
        return ranks if worth and not resting else ()

    def waits(self, batch: Batch) -> bool:
        """One that insists on NCCL waits for it in its first call, and so learns of a refusal."""
        waits = batch.limits.exchange == "nccl" and not self._has_waited
        self._waiting |= waits
        return waits

    def call_ended(self) -> None:
        self._has_waited = self._waiting

    def declined(self, batch: Batch) -> None:
        now = time.monotonic()
        resting = {ranks: until for ranks, until in self._resting_until.items() if until > now}
        self._resting_until = {**resting, batch.ranks: now + _REST}
