"""A client's standing interest in a published name."""

from __future__ import annotations

import asyncio
import copy
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from mgknn.cluster.client import connect
from mgknn.cluster.client.claim import Claim, Superseded
from mgknn.cluster.client.handle import RemoteShards
from mgknn.cluster.protocol.faults import PAUSE
from mgknn.cluster.protocol.messages import Lookup
from mgknn.deadline import Deadline
from mgknn.errors import ClusterError, DeadlineError
from mgknn.storage.contents import Header


@dataclass(eq=False)
class Edition:
    """What a name stood for at one time. It owns nothing, and so keeps nothing alive."""

    token: str
    header: Header
    shards: RemoteShards
    #: The latest epoch of the names in which it is known to have had the name.
    epoch: int


class Subscription:
    """Owns the latest edition that it has heard of.

    An index is held only while a call or a lazy result needs it, so an idle notebook does not keep
    a replaced one on the GPUs.
    """

    def __init__(self, client: Any, name: str) -> None:
        self._client, self.name, self.closed = client, name, False
        self._latest: Edition | None = None

    @property
    def latest(self) -> Edition | None:
        """Unless it cannot be used any more."""
        edition = self._latest
        return edition if edition and edition.shards.link.open and not self.closed else None

    @contextmanager
    def assuming(self, edition: Edition) -> Iterator[tuple[Claim, RemoteShards]]:
        """A handle for one call, without asking. Its search has a worker vouch for the name."""
        claim, shards = (
            Claim(edition.epoch, partial(self._secure, edition)),
            copy.copy(edition.shards),
        )
        shards.rows = replace(shards.rows, claim=claim)
        try:
            yield claim, shards
        finally:
            if hold := claim.end():
                shards.abandon(hold)

    async def _secure(self, edition: Edition, hold: str, vouched: bool) -> None:
        link, client = edition.shards.link, edition.shards.client.id
        if vouched:
            await link.call_catalog("keep", edition.shards.id, hold, client)
            return
        found = await link.call_catalog("hold", self.name, hold, client, edition.token)
        if not isinstance(found, Lookup) or found.edition != edition.token:
            raise Superseded
        edition.epoch = found.epoch

    def hold(self, deadline: Deadline) -> tuple[Edition, RemoteShards]:
        """What has the name now, and a handle that holds it for as long as its rows are in use."""
        if self.closed:
            raise ValueError(f"This handle on {self.name!r} has been closed. Attach again.")
        # An address gives a new client once the old one has given up on its scheduler.
        client = connect.resolve(self._client, deadline)
        edition, hold = self._latest, uuid.uuid4().hex
        assert client is not None
        if edition is None or edition.shards.client is not client:
            edition, shards = None, RemoteShards(client, deadline)
        else:
            shards = copy.copy(edition.shards)
        try:
            found = self._look_up(shards, hold, edition.token if edition else None, deadline)
        except BaseException:
            shards.abandon(hold)
            raise
        if found.news is not None:
            spec, header = found.news
            shards.refer_to(spec, changes=not (spec.n_shards or header.refusal))
            edition = self._latest = Edition(found.edition, header, copy.copy(shards), found.epoch)
        assert edition is not None
        # An object with a life of its own, but with the same route.
        edition.epoch, shards.rows = found.epoch, replace(edition.shards.rows)
        shards.release_with_rows(hold)
        return edition, shards

    def _look_up(
        self, shards: RemoteShards, hold: str, known: str | None, deadline: Deadline
    ) -> Lookup:
        """Waits for a name that the scheduler is still loading."""
        request, began, why = (self.name, hold, shards.client.id, known), time.monotonic(), ""

        def ask() -> Lookup | str:
            try:
                return shards.call_catalog("hold", *request, deadline=deadline)  # type: ignore[no-any-return]
            except ClusterError as error:
                if not why or isinstance(error, DeadlineError):
                    raise
                return str(error)  # One broken connection among many does not end the wait.

        try:
            while isinstance(found := ask(), str):
                why = f"The scheduler is not yet serving {self.name!r}. {found}"
                if time.monotonic() - began > shards.link.limits.recovery:
                    raise ClusterError(why)
                shards.link.run(asyncio.sleep(2 * PAUSE), deadline)
        except DeadlineError:
            if why:
                raise DeadlineError(f"The call's timeout has passed. {why}") from None
            raise
        return found
