"""Which Dask client a fit runs on."""

from __future__ import annotations

import threading
from typing import Any

from distributed import Client, get_client

from mgknn.errors import ClusterError
from mgknn.settings import Limits

# One connection an address, kept open: an index lives no longer than the client that fitted it.
_by_address: dict[str, Client] = {}
_lock = threading.Lock()


def resolve(client: Any, *, use_current: bool = False) -> Client | None:
    if isinstance(client, str):
        return _connected(client)
    if client is None and use_current:
        try:
            client = get_client()
        except ValueError:
            return None
    if client is None:
        return None
    if not isinstance(client, Client):
        raise TypeError(
            "client must be a distributed.Client or a scheduler address, not a "
            f"{type(client).__name__}."
        )
    if client.asynchronous:
        raise ValueError("mgknn needs a synchronous Client, but this one is asynchronous.")
    return client


def _connected(address: str) -> Client:
    with _lock:
        if address not in _by_address or _by_address[address].status != "running":
            try:
                seconds = Limits.current().stall
                _by_address[address] = Client(address, set_as_default=False, timeout=seconds)
            except OSError as error:
                raise ClusterError(
                    f"No scheduler answered at {address}. Check the address, and that it is up."
                ) from error
        return _by_address[address]
