"""A client's standing interest in a published name."""

from __future__ import annotations

import copy
import uuid
from dataclasses import dataclass
from typing import Any

from mgknn.cluster.client import connect
from mgknn.cluster.client.handle import RemoteShards
from mgknn.deadline import Deadline
from mgknn.errors import ClusterError
from mgknn.settings import Limits
from mgknn.storage.contents import Header


@dataclass(frozen=True)
class Edition:
    """What a name stood for at one time. By itself it keeps nothing alive."""

    token: str
    header: Header
    shards: RemoteShards


class Subscription:
    """An index is held only while a call or a lazy result needs it, so an idle notebook does not
    keep a replaced one on the GPUs."""

    def __init__(self, client: Any, name: str) -> None:
        self._client, self.name, self.closed = client, name, False
        self._latest: Edition | None = None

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
        request = self.name, hold, client.id, edition and edition.token, Limits.current()
        try:
            news = shards.call_catalog("hold", *request, deadline=deadline)
        except BaseException:
            shards.abandon(hold)
            raise
        if isinstance(news, str):
            raise ClusterError(f"The scheduler is not yet serving {self.name!r}. {news}")
        if news is not None:
            token, spec, header = news
            shards.refer_to(spec)
            edition = self._latest = Edition(token, header, copy.copy(shards))
        assert edition is not None
        # An object with a life of its own, but with the same state, such as the latest route.
        shards.rows = object.__new__(type(edition.shards.rows))
        shards.rows.__dict__ = edition.shards.rows.__dict__
        shards.release_with_rows(hold)
        return edition, shards
