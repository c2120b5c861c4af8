"""Getting copies of shards: from other workers, or from files."""

from __future__ import annotations

import asyncio
import uuid
from functools import partial
from typing import Any

from mgknn.arrays import Array
from mgknn.cluster.protocol import calls
from mgknn.cluster.protocol.calls import Channel
from mgknn.cluster.protocol.faults import Fault, Kind
from mgknn.cluster.protocol.messages import RESTORE
from mgknn.cluster.protocol.spec import Spec
from mgknn.cluster.protocol.transports import device_buffers
from mgknn.cluster.worker.executor import Executor
from mgknn.cluster.worker.spool import Spool
from mgknn.settings import Limits
from mgknn.storage.contents import Excerpt

#: Shards that a worker takes in at a time.
_AT_ONCE = 2


class Transfers:
    """Owns the transfers into one worker's spool."""

    def __init__(self, worker: Any, files: Spool, executor: Executor) -> None:
        self._worker, self._files, self._executor = worker, files, executor
        self._room = asyncio.Semaphore(_AT_ONCE)
        #: In a row. Each failure turns to the next source.
        self._failed = 0
        self._tidying: set[asyncio.Future[None]] = set()

    async def fetch(self, spec: Spec, shard: int, sources: tuple[str, ...], limits: Limits) -> None:
        transfer, source = uuid.uuid4().hex, sources[self._failed % len(sources)]
        # After a failure it goes through the host, in case the GPU had no room.
        direct = device_buffers.can_travel(self._worker.address) and not self._failed

        async def get(offset: int) -> Array:
            channel = Channel(self._worker, source, limits, connect=min(limits.stall, 2))
            return await channel.call("copy", spec, shard, offset, direct)

        try:
            async with self._room:
                piece, offset, whole = await get(0), 0, False
                while not whole:
                    if not len(piece):
                        raise Fault(Kind.MOVED, source)
                    offset += len(piece)
                    write = partial(self._files.write, spec, shard, transfer, piece)
                    # The next piece travels while this one is written.
                    piece, whole = await calls.together(
                        [get(offset), self._executor.run("repair", write)]
                    )
            self._failed = 0
        except BaseException as error:
            key = spec.id, shard
            tidy = self._executor.run("drop", lambda _: self._files.discard(key, transfer))
            calls.in_background(tidy, self._tidying)
            if isinstance(error, Fault):
                self._failed += 1
                await asyncio.sleep(limits.tick)
            raise

    async def restore(self, spec: Spec, shard: int, excerpt: Excerpt) -> None:
        async with self._room:
            await self._executor.run(
                RESTORE,
                lambda monitor: self._files.assemble(spec, shard, excerpt.blocks(monitor), monitor),
            )
