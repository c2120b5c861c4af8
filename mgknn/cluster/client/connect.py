"""Which Dask client a fit runs on."""

from __future__ import annotations

import threading
from typing import Any

import dask.config
from distributed import Client, get_client
from distributed.comm import get_address_host

from mgknn.cluster.protocol import dask_internals
from mgknn.cluster.protocol.transports import device_buffers
from mgknn.deadline import Deadline
from mgknn.errors import ClusterError
from mgknn.settings import Limits

# One connection an address, kept open: an index lives no longer than the client that fitted it.
_by_address: dict[str, Client] = {}
_lock = threading.Lock()


def resolve(
    client: Any, deadline: Deadline | None = None, *, use_current: bool = False
) -> Client | None:
    if isinstance(client, str):
        if deadline:
            deadline.step()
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
        client = _by_address.get(address)
        if client is None or client.status != "running" or client in dask_internals.inherited:
            client = _by_address[address] = connect(address)
        return client


def connect(address: str) -> Client:
    """A new client, which the caller closes."""
    try:  # A Client that fails on this takes long to go away.
        get_address_host(address)
    except ValueError as error:
        raise ValueError(f"{address!r} is not an address like tls://host:8786: {error}") from None
    secure = address.startswith("tls://")
    if secure and not dask.config.get("distributed.comm.tls.client.cert"):
        raise ClusterError(
            f"{address} needs a client certificate, and Dask's settings have none. Set "
            "DASK_CONFIG to the full path of the cluster's client.yaml before Python starts, or "
            "pass a Client with its security."
        )
    if device_buffers.is_ucx(address):
        device_buffers.check_installed()
        device_buffers.check_allowed(
            address, bool(dask.config.get("distributed.comm.require-encryption"))
        )
    try:
        return Client(address, set_as_default=False, timeout=Limits.current().stall)
    except OSError as error:
        also = "it knows this client's certificate" if secure else "it does not want tls://"
        raise ClusterError(
            f"No scheduler answered at {address}. Check the address, that it is up, and that "
            f"{also}."
        ) from error
