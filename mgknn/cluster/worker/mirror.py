"""A worker's copy of the log of an index that has no folder, as files in its spool."""

from __future__ import annotations

import asyncio
from collections import defaultdict
from collections.abc import Collection, Mapping

import xxhash

from mgknn.cluster.protocol.faults import Fault, Kind
from mgknn.cluster.worker.executor import Executor
from mgknn.cluster.worker.spool import Spool
from mgknn.search.monitor import Monitor

_SUFFIX = ".log"


class Mirror:
    """Owns those files, and for each index the latest turn that it has seen.

    A turn is a writer's epoch and the number of its call. One that was overtaken changes nothing.
    """

    def __init__(self, files: Spool, executor: Executor) -> None:
        self._files, self._executor = files, executor
        self._turns: dict[str, tuple[int, int]] = {}
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def change(
        self,
        index: str,
        turn: tuple[int, int],
        written: Mapping[str, bytes],
        removed: Collection[str],
        listing: bool,
    ) -> set[str]:
        """Write files, in their order, and remove others. With `listing`, returns all the names."""

        def change(monitor: Monitor) -> set[str]:
            with self._files.folder_of(index) as folder:
                for name, data in written.items():
                    monitor.step()
                    with (pending := folder / "log.part").open("wb") as file:
                        file.writelines([data, xxhash.xxh3_64_digest(data)])
                    pending.replace(folder / f"{name}{_SUFFIX}")
                for name in removed:
                    (folder / f"{name}{_SUFFIX}").unlink(missing_ok=True)
                return {path.stem for path in folder.glob(f"*{_SUFFIX}")} if listing else set()

        async def in_turn() -> set[str]:
            async with self._locks[index]:
                if turn < self._turns.get(index, turn):
                    raise Fault(Kind.MOVED, detail="It has heard from a later writer.")
                self._turns[index] = turn
                return await self._executor.run("mirror", change)

        # If the caller hangs up, the next must still wait for this one's thread.
        return await asyncio.shield(in_turn())

    async def read(self, index: str, name: str) -> bytes | None:
        """None if it is not here, or damaged."""

        def read(monitor: Monitor) -> bytes | None:
            with self._files.folder_of(index) as folder:
                path = folder / f"{name}{_SUFFIX}"
                data = path.read_bytes() if path.exists() else b""
            return data[:-8] if xxhash.xxh3_64_digest(data[:-8]) == data[-8:] else None

        return await self._executor.run("mirror", read)

    def forget(self, indexes: Collection[str]) -> None:
        for index in indexes:
            self._turns.pop(index, None)
            self._locks.pop(index, None)
