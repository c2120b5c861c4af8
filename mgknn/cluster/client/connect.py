"""Which Dask client a call runs on, and connecting to a scheduler by its address."""

from __future__ import annotations

import os
import threading
from concurrent.futures import Future, wait
from typing import Any

import dask.config
from distributed import Client, get_client, get_worker
from distributed.comm import get_address_host

from mgknn.cluster.protocol import dask_internals
from mgknn.cluster.protocol.transports import device_buffers
from mgknn.deadline import Deadline
from mgknn.errors import ClusterError, DeadlineError
from mgknn.settings import Limits

#: One connection for each process and address, kept open: an index lives no longer than the client
#: that fitted it. Those that came with a fork stay, since closing them would wait for no one.
_connections: dict[tuple[int, str], Future[Client]] = {}
#: Never held while waiting, so that one scheduler cannot hold up calls to another.
_lock = threading.Lock()


def resolve(
    client: Any, deadline: Deadline | None = None, *, use_current: bool = False
) -> Client | None:
    """The client that ``client=`` stands for; None for a call in this process."""
    if isinstance(client, str):
        return _connected(client, deadline or Deadline(None))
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
    dask_internals.support.check()
    return client


def in_task(scheduler: str, deadline: Deadline) -> Any:
    """The worker that runs this task; or else a client of that scheduler."""
    try:
        return get_worker()
    except ValueError:
        return _connected(scheduler, deadline)


def _connected(address: str, deadline: Deadline) -> Client:
    """Callers share an attempt, which goes on in a thread of its own if one of them gives up."""
    key = os.getpid(), address
    with _lock:
        attempt = _connections.get(key)
        if attempt is None or _is_spent(attempt):
            attempt = Future()
            threading.Thread(
                target=_attempt, args=(address, attempt), name="mgknn-connect", daemon=True
            ).start()
            _connections[key] = attempt
    try:
        while not (attempt.done() or wait([attempt], timeout=0.02).done):
            deadline.step()
    except DeadlineError:
        raise DeadlineError(
            f"No scheduler answered at {address} within the call's timeout. Check the address and "
            "that it is up, or raise the timeout."
        ) from None
    return attempt.result()


def _is_spent(attempt: Future[Client]) -> bool:
    return attempt.done() and (bool(attempt.exception()) or attempt.result().status != "running")


def _attempt(address: str, outcome: Future[Client]) -> None:
    try:
        outcome.set_result(connect(address))
    except BaseException as error:
        outcome.set_exception(error)


def connect(address: str) -> Client:
    """A new client, which the caller closes. Either takes at most twice its connect timeout."""
    dask_internals.support.check()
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
    timeout = device_buffers.connect_timeout(address, Limits.current().stall)
    try:
        return dask_internals.BoundedClient(address, set_as_default=False, timeout=timeout)
    except OSError as error:
        also = "it knows this client's certificate" if secure else "it does not want tls://"
        raise ClusterError(
            f"No scheduler answered at {address}. Check the address, that it is up and not frozen, "
            f"and that {also}."
        ) from error
