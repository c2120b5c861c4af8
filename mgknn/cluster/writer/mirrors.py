"""The log of an index that has no folder: ``replicas`` workers each keep all of it.

A commit returns once all the mirrors that the catalog knows of have it. So any one of them has
every write that returned, and the next writer is chosen among them.
"""

from __future__ import annotations

import asyncio
import itertools
import logging
import pickle
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from mgknn.cluster.client.link import Link
from mgknn.cluster.protocol import calls
from mgknn.cluster.protocol.faults import PAUSE, Fault, Kind
from mgknn.cluster.protocol.messages import MESSAGE_BYTES, Attempt
from mgknn.errors import ClusterError, DataLostError
from mgknn.storage.versions import Version

logger = logging.getLogger("mgknn")


def _file(serial: int) -> str:
    return f"version-{serial}"


class Mirrors:
    """Owns the record of which files each mirror has. It works on the worker's event loop."""

    def __init__(
        self, link: Link, index: str, epoch: int, catalog: Callable[..., Awaitable[Any]]
    ) -> None:
        self._link, self._index, self._epoch, self._catalog = link, index, epoch, catalog
        self._calls, self._turn = itertools.count(), asyncio.Lock()
        #: Their addresses by the keys of their members; and the keys that the catalog has.
        self._targets: dict[str, str] = {}
        self._recorded: set[str] = set()
        self._has: dict[str, set[str]] = {}
        #: The versions that may be too new for the next sweep to know of.
        self._later: list[Version] = []

    async def _call(self, address: str, op: str, *arguments: object) -> Any:
        attempt = Attempt({}, alone=False, connect=min(2, self._link.limits.stall))
        try:
            return await self._link.call_worker(address, attempt, op, self._index, *arguments)
        except Fault as fault:
            raise fault.located(address, "mirror") from None

    async def _change(
        self,
        address: str,
        written: Mapping[str, bytes],
        removed: Sequence[str] = (),
        listing: bool = False,
    ) -> set[str]:
        turn = self._epoch, next(self._calls)
        return set(await self._call(address, "mirror", turn, written, removed, listing))

    async def read(self, name: str) -> Any:
        """From this worker's own copy. Raises `LookupError` if that lacks it."""
        if (data := await self._call(self._link.node.address, "mirrored", name)) is None:
            raise LookupError(name)
        return pickle.loads(data)

    async def version(self, serial: int) -> Version:
        bare, runs = await self.read(_file(serial))
        return replace(bare, deleted=tuple([await self.read(name) for name in runs]))  # type: ignore[no-any-return]

    async def newest(self) -> Version:
        """From now on this worker's copy refuses the earlier writers."""
        names = await self._change(self._link.node.address, {}, listing=True)
        serials = [int(name.partition("-")[2]) for name in names if name.startswith("version-")]
        try:
            return await self.version(max(serials, default=-1))
        except LookupError:
            raise DataLostError("This worker's copy of the index's writes is gone.") from None

    def reconsider(self) -> None:
        self._targets = {}

    async def commit(self, version: Version, small: Callable[[Version], Mapping[str, Any]]) -> None:
        """`small` gives a version's small segments by name, each as a block or as None."""
        limits, failed, began = self._link.limits, list[Fault](), time.monotonic()
        async with self._turn:
            self._later.append(version)
            while True:
                targets = self._targets = self._targets or await self._catalog("mirrors", failed)
                try:
                    pushes = (self._push(each, version, small) for each in targets.values())
                    await calls.together(pushes)
                    break
                except Fault as fault:
                    failed, self._targets = [*failed, fault], {}
                    self._has.pop(fault.worker, None)
                    own = fault.worker == self._link.node.address and fault.kind is Kind.RAISED
                    if own or time.monotonic() - began > limits.recovery + limits.stall:
                        raise ClusterError(f"The write could not be kept: {fault.cause}") from None
                    if fault.kind is Kind.RAISED:
                        logger.warning("mgknn: writes are not mirrored there: %s", fault.cause)
                    await asyncio.sleep(PAUSE)
            if targets.keys() != self._recorded:
                self._recorded = set()
                await self._catalog("mirrored", [*targets])
                self._recorded = {*targets}
            self._has = {address: self._has[address] for address in targets.values()}

    async def _push(
        self, address: str, version: Version, small: Callable[[Version], Mapping[str, Any]]
    ) -> None:
        versions = [version]
        if (has := self._has.get(address)) is None:
            has, versions = (
                await self._change(address, {}, listing=True),
                [*await self._pinned(), version],
            )
        files: dict[str, bytes] = {}
        for name, part in self._parts(versions, small):
            # Another attempt may have left a version under the same name.
            if name not in has or isinstance(part, tuple):
                part = await self.read(name) if part is None else part
                files[name] = pickle.dumps(part, protocol=5)
            if sum(map(len, files.values())) >= MESSAGE_BYTES // 2:
                await self._change(address, files)
                has, files = has | files.keys(), {}
        await self._change(address, files)
        has.update(files)
        self._has[address] = has

    async def _pinned(self) -> list[Version]:
        """The older versions that a new mirror needs too."""
        found = []
        for serial in await self._catalog("attend", None, ()):
            with suppress(LookupError):
                found.append(await self.version(serial))
        return found

    @staticmethod
    def _parts(
        versions: Sequence[Version], small: Callable[[Version], Mapping[str, Any]]
    ) -> Iterator[tuple[str, Any]]:
        """Each version comes after all that it needs."""
        for version in versions:
            yield from small(version).items()
            yield from ((run.name, run) for run in version.deleted)
            yield (
                _file(version.serial),
                (replace(version, deleted=()), [r.name for r in version.deleted]),
            )

    async def sweep(self, kept: Sequence[Version]) -> None:
        """A mirror that fails is left for the next commit to notice."""
        async with self._turn:
            newest = max(version.serial for version in kept)
            self._later = [version for version in self._later if version.serial >= newest]
            needed = set[str]()
            for version in *kept, *self._later:
                needed |= {_file(version.serial), *(run.name for run in version.deleted)}
                needed |= {segment.name for segment in version.segments}
            for address, has in list(self._has.items()):
                if unused := has - needed:
                    has -= unused
                    try:
                        await self._change(address, {}, [*unused])
                    except Fault:
                        del self._has[address]
