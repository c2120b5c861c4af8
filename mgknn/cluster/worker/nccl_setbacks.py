"""A leader's memory of the NCCL groups that failed, or were not formed."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress

from mgknn.cluster.protocol.messages import Batch
from mgknn.cluster.worker.nccl_rank import ENGAGED
from mgknn.errors import Refusal

#: Most seconds that NCCL is rested after failing time and again.
_LONGEST_REST = 300.0
#: So many refused groups are remembered. Their ranks change with each restart of a worker.
_MOST_REFUSED = 256


class Setbacks:
    """Owns the reasons not to set up a group just now, or not in the background."""

    def __init__(self) -> None:
        self._rest = self._rest_until = 0.0
        self._refused: deque[Hashable] = deque(maxlen=_MOST_REFUSED)
        self._declined_until: dict[Hashable, float] = {}

    @property
    def resting(self) -> bool:
        return time.monotonic() < self._rest_until

    def rest(self) -> None:
        """For longer each time, until that is `overcome`."""
        self._rest_until = time.monotonic() + self._rest
        self._rest = min(_LONGEST_REST, 2 * self._rest + 1)

    def overcome(self) -> None:
        """A new generation has answered a batch."""
        self._rest = 0

    @contextmanager
    def noting_refusal(self, batch: Batch) -> Iterator[None]:
        with suppress(ValueError):
            self._refused.remove(wish(batch))
        try:
            yield
        except Refusal:
            self._refused.append(wish(batch))
            raise

    def was_refused(self, batch: Batch) -> bool:
        return wish(batch) in self._refused

    def declined(self, batch: Batch) -> None:
        now = time.monotonic()
        recent = {key: until for key, until in self._declined_until.items() if until > now}
        self._declined_until = {**recent, wish(batch): now + ENGAGED}

    def was_just_declined(self, batch: Batch) -> bool:
        return time.monotonic() < self._declined_until.get(wish(batch), 0)


def wish(batch: Batch) -> Hashable:
    """All that decides whether a batch gets a group."""
    return batch.ranks, batch.spec.device, batch.limits.exchange
