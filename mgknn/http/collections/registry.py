"""The collections of one process: from a name to an open index, and work on that index."""

from __future__ import annotations

import asyncio
import logging
import threading
import uuid
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, TypeAlias, TypeVar

from mgknn.errors import ClusterError, DataLostError
from mgknn.http import models
from mgknn.http.collections.catalog import Catalog, Record, is_name, not_found
from mgknn.http.collections.lease import LeasedCatalog
from mgknn.http.collections.places import Here, OnCluster, published_name
from mgknn.http.collections.threads import Threads
from mgknn.http.collections.view import METRICS, View
from mgknn.http.ids import Ids
from mgknn.http.limits import Rejection
from mgknn.http.payloads.derived import Derived
from mgknn.index import Index
from mgknn.storage.epochs import Ousted

logger = logging.getLogger("mgknn.http")

T = TypeVar("T")
#: A collection of the folder, or the name of a published index.
Target: TypeAlias = Record | str

#: Seconds between checks that every collection is open.
UPKEEP = 2.0
_THREADS = 32


class Registry:
    """Its state belongs to the event loop."""

    def __init__(self, place: Here | OnCluster) -> None:
        self._place, self._folder = place, place.folder
        self._is_shared = isinstance(place, OnCluster)
        self.catalog, self._changing = LeasedCatalog(self._folder, self._is_shared), asyncio.Lock()
        self._indexes: dict[Target, asyncio.Task[Index]] = {}
        self._chores: set[asyncio.Task[Any]] = set()
        # Apart, so that neither a slow disk nor a frozen scheduler holds up a search.
        self._readers, self._writers = Threads(_THREADS, "read"), Threads(_THREADS, "write")
        self._others = Threads(_THREADS, "open")
        #: Why it is not ready, if it is not.
        self.problem: str | None = "The collections are being opened."

    async def find(self, name: str) -> Target:
        known = await self.catalog.get()
        name = known.aliases.get(name, name)
        if name in known.collections or name in self._indexes:
            return known.collections.get(name, name)
        if not is_name(name) or name not in await self.published():
            raise not_found(name)
        return name

    async def published(self) -> list[str]:
        return await self._others.run(lambda _: self._place.published())

    async def exists(self, name: str) -> bool:
        try:
            target = await self.find(name)
            return isinstance(target, Record) or await self.read(target, View.fits)
        except Rejection as rejection:
            if rejection.status != 404:
                raise
            return False

    async def read(self, target: Target, function: Callable[[View], T]) -> T:
        """On one version of the index. The function may be called again."""

        def run(index: Index, cancelled: threading.Event) -> T:
            return index._read(lambda fixed: function(View.fixed(fixed, target, cancelled)))

        return await self._run(self._readers, target, run)

    async def write(self, target: Target, function: Callable[[View], T]) -> T:
        if isinstance(target, str):
            await self.read(target, lambda _: None)
            raise _read_only(target)

        def run(index: Index, cancelled: threading.Event) -> T:
            return function(View(index, target.vector, Ids(), Derived(shared=True), cancelled))

        return await self._run(self._writers, target, run)

    async def _run(
        self, threads: Threads, target: Target, function: Callable[[Index, threading.Event], T]
    ) -> T:
        async def attempt(opening: asyncio.Task[Index]) -> T:
            index = opening.result() if opening.done() else await asyncio.shield(opening)
            return await threads.run(lambda stop: function(index._with(cancelled=stop), stop))

        try:
            return await attempt(opening := self._opening(target))
        except Rejection:
            raise
        except (Ousted, DataLostError):
            if self._is_shared:  # The scheduler opens the folder anew when it is next asked to.
                self._forget(target, opening)
            raise
        except ValueError:
            # That is also how an index refuses once it is closed, or its scheduler has restarted.
            if isinstance(target, Record) and await self.find(target.name) != target:
                raise not_found(target.name) from None
            if not self._is_shared:
                raise
            if published_name(target, self._folder) not in await self.published():
                self._forget(target, opening)
        return await attempt(self._opening(target))

    def _forget(self, target: Target, opening: asyncio.Task[Index]) -> None:
        if self._indexes.get(target) is opening:
            del self._indexes[target]

    def _opening(self, target: Target) -> asyncio.Task[Index]:
        def forget_failure(opening: asyncio.Task[Index]) -> None:
            if opening.cancelled() or opening.exception():
                self._forget(target, opening)

        if target not in self._indexes:
            if (
                isinstance(target, Record)
                and self.catalog.latest.collections.get(target.name) != target
            ):
                raise not_found(target.name)
            self._indexes[target] = self._chore(self._others.run(lambda _: self._open(target)))
            self._indexes[target].add_done_callback(forget_failure)
        return self._indexes[target]

    def _open(self, target: Target) -> Index:
        if isinstance(target, Record):
            try:
                return self._place.open(target)
            except (OSError, ValueError) as error:
                raise OSError(f"The collection {target.name!r} cannot be opened: {error}") from None
        assert isinstance(self._place, OnCluster)
        with suppress(ValueError):
            index, never = self._place.attach(target), threading.Event()
            if isinstance(index, Index) and index._read(
                lambda i: View.fixed(i, target, never).fits()
            ):
                return index
        raise not_found(target)

    def _chore(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """It runs to its end, even if the client that asked for it hangs up."""
        task = asyncio.create_task(work)
        self._chores.add(task)
        task.add_done_callback(self._chores.discard)
        task.add_done_callback(lambda _: task.cancelled() or task.exception())
        return task

    async def _in_turn(self, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        await self._changing.acquire()
        task = self._chore(work())
        task.add_done_callback(lambda _: self._changing.release())
        return await asyncio.shield(task)

    async def create(self, name: str, vector: str, params: models.VectorParams) -> None:
        record = Record(name, uuid.uuid4().hex, vector)

        def make() -> None:
            path, metric = self._folder.show(record.place), METRICS[params.distance]
            Index.create(params.size, metric, path=path, device="cpu").close()

        async def create() -> None:
            (await self.catalog.get()).check_free(name)
            if name in await self.published():
                raise Rejection(f"A published index {name!r} already exists.", 409)
            await asyncio.to_thread(make)
            try:
                await self.catalog.change(lambda known: known.add(record))
            except Rejection:
                await asyncio.to_thread(self._folder.remove_folder, record.place)
                raise

        await self._in_turn(create)
        await self.read(record, lambda _: None)

    async def delete(self, name: str) -> bool:
        async def delete() -> bool:
            published = await self.published()
            if name not in (await self.catalog.get()).collections:
                if is_name(name) and name in published:
                    raise _read_only(name)
                return False
            await self.catalog.change(lambda known: known.drop(name))
            with suppress(ClusterError, OSError):  # It is deleted, and the upkeep will try again.
                await self._sweep()
            return True

        return await self._in_turn(delete)

    async def change_aliases(self, actions: list[models.AliasAction]) -> None:
        published = [*filter(is_name, await self.published())]

        def edit(known: Catalog) -> None:
            for action in actions:
                known.apply(action, published)

        await self._in_turn(lambda: self.catalog.change(edit))

    async def _sweep(self) -> None:
        """Finish every deletion, whichever process began it."""
        known = await self.catalog.get()
        opened = (each for each in self._indexes if isinstance(each, Record))
        gone = {*known.dropped, *opened} - {*known.collections.values()}
        for record in gone:
            await self._withdraw(record)
            # Only on the catalog's word: a record may also be missing because its disk is.
            if record in known.dropped:
                await asyncio.to_thread(self._folder.remove_folder, record.place)

        def edit(latest: Catalog) -> None:
            latest.dropped = [each for each in latest.dropped if each not in known.dropped]

        if known.dropped:
            await self.catalog.change(edit)

    async def _withdraw(self, record: Record) -> None:
        await self._close(record)
        await self._others.run(lambda _: self._place.withdraw(record))

    async def _close(self, target: Target) -> None:
        if opening := self._indexes.pop(target, None):
            await asyncio.wait([opening])
            if not opening.exception():
                await asyncio.to_thread(opening.result().close)

    async def keep_open(self) -> None:
        """So that no request need wait for a collection to load, after any restart."""
        told: set[str] = set()
        while True:
            try:
                troubles, self.problem = await self._open_all(), None
            except (ClusterError, OSError, ValueError) as error:
                troubles, self.problem = (
                    {str(error)},
                    "The folder or the scheduler is out of reach.",
                )
            for trouble in troubles - told:
                logger.error("%s", trouble)
            told = troubles
            await asyncio.sleep(UPKEEP)

    async def _open_all(self) -> set[str]:
        """One collection that cannot be opened or removed does not make the others unready."""
        troubles = set()
        try:
            await self._in_turn(self._sweep)
        except OSError as error:
            troubles.add(str(error))
        opened = {target: task for target, task in self._indexes.items() if task.done()}
        served = await self.published()
        for target, opening in opened.items():
            if self._is_shared and published_name(target, self._folder) not in served:
                self._forget(target, opening)
        for record in (await self.catalog.get()).collections.values():
            try:
                with suppress(Rejection):  # It has been deleted meanwhile.
                    await asyncio.shield(self._opening(record))
            except (ClusterError, OSError, MemoryError) as error:
                troubles.add(str(error))
        return troubles

    async def close(self) -> None:
        await asyncio.gather(*self._chores, return_exceptions=True)
        for target in [*self._indexes]:
            await self._close(target)


def _read_only(name: str) -> Rejection:
    return Rejection(
        f"{name!r} is a published index outside this service's folder. Changing or deleting it "
        "over HTTP is not supported: use the mgknn command or Python."
    )
