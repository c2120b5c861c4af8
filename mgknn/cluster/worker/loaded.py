"""The shards of one index that a worker has on its device."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from mgknn.cluster.protocol import costs
from mgknn.cluster.protocol.spec import Spec
from mgknn.search.block import Block
from mgknn.search.coded import is_coded
from mgknn.search.devices import Device
from mgknn.search.searcher import Searcher


@dataclass
class LoadedIndex:
    """Owns their searchers: one a shard, or one for the whole index, which is quicker; or both."""

    spec: Spec
    device: Device
    shards: dict[int, Searcher] = field(default_factory=dict)
    whole: Searcher | None = None
    #: When a search of only some of the shards last asked for each. Those stay beside a `whole`.
    used: dict[int, float] = field(default_factory=dict)
    #: Seconds that searches have lost, on this worker, for want of a `whole`.
    wasted: float = 0.0
    _answered_by_unloaded: Counter[str] = field(default_factory=Counter)

    @property
    def on_cpu(self) -> bool:
        return self.device.kind == "cpu"

    @property
    def serving(self) -> frozenset[int]:
        return frozenset(range(self.spec.n_shards) if self.whole else self.shards)

    @property
    def _searchers(self) -> list[Searcher]:
        return [*self.shards.values(), *([self.whole] if self.whole else [])]

    @property
    def streams(self) -> bool:
        # Their block stays on the host in any case.
        if self.spec.rows.sparse or is_coded(self.spec.rows.dtype):
            return False
        return self.device.kind == "gpu" and any(s.rows_on_gpu is None for s in self._searchers)

    @property
    def answered(self) -> Counter[str]:
        total = self._answered_by_unloaded.copy()
        for searcher in self._searchers:
            total.update(dict(searcher.answered))
        return total

    @property
    def worth_combining(self) -> bool:
        complete = self.whole is None and 1 < len(self.shards) == self.spec.n_shards
        return complete and self.wasted >= costs.combining(self.spec, self.on_cpu)

    def note_use(self, shards: Sequence[int]) -> None:
        if len(shards) < self.spec.n_shards:
            self.used.update(dict.fromkeys(shards, time.monotonic()))

    @property
    def doubled(self) -> set[int]:
        """The shards that the `whole` has made needless."""
        return self.shards.keys() - self.used.keys() if self.whole else set()

    def lacking(self, shards: Sequence[int]) -> list[int]:
        """Those that have to be loaded before just these shards can be searched."""
        if self.whole and len(shards) == self.spec.n_shards:
            return []
        return [shard for shard in shards if shard not in self.shards]

    def searchers(self, shards: Sequence[int], n_queries: int) -> dict[int, Searcher]:
        """For a search, by their first positions."""
        if len(shards) == self.spec.n_shards:
            if self.whole:
                return {0: self.whole}
            self.wasted += costs.blocks(self.on_cpu, len(shards), n_queries)
        return {self.spec.span(shard)[0]: self.shards[shard] for shard in shards}

    def read(self, shard: int, rows: slice) -> Block:
        """A view of some of a shard. Its rows are on the GPU if they are loaded there."""
        searcher, start = self.shards.get(shard), 0
        if searcher is None:
            searcher, start = self.whole, self.spec.span(shard)[0]
        assert searcher is not None
        rows, block = slice(start + rows.start, start + rows.stop), searcher.block
        resident = searcher.rows_on_gpu
        return Block(block.rows if resident is None else resident, block.payload, block.table)[rows]

    def idle(self, shards: Iterable[int], seconds: float) -> set[int]:
        since = time.monotonic() - seconds
        return {shard for shard in shards if self.used.get(shard, since) <= since}

    def unload(self, shards: set[int], *, whole: bool) -> None:
        gone = [self.shards.pop(shard, None) for shard in shards]
        self.used = {shard: when for shard, when in self.used.items() if shard not in shards}
        if whole:
            gone.append(self.whole)
            self.whole, self.wasted = None, 0.0
        for searcher in filter(None, gone):
            self._answered_by_unloaded.update(dict(searcher.answered))
