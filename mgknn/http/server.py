"""The process: its socket, its TLS, and its end."""

from __future__ import annotations

import asyncio
import fcntl
import gc
import ipaddress
import logging
import math
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from mgknn import allocator
from mgknn.http import limits
from mgknn.storage.folder import Folder

logger = logging.getLogger("mgknn.http")

#: Longer than clients and load balancers keep an idle connection, so that they close it first.
_IDLE_SECONDS = 75


class _BoundedProtocol(HttpToolsProtocol):
    """Uvicorn would gather a request's headers without end, in bytes and in time."""

    _unhandled = 0
    _patience: asyncio.TimerHandle | None = None

    def _expect_headers(self, expected: bool) -> None:
        if self._patience:
            self._patience.cancel()
        if expected:
            self._patience = self.loop.call_later(_IDLE_SECONDS, self.transport.close)

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._expect_headers(True)

    def connection_lost(self, exc: Exception | None) -> None:
        self._expect_headers(False)
        super().connection_lost(exc)

    def on_message_begin(self) -> None:
        self._expect_headers(True)
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._expect_headers(False)
        super().on_headers_complete()

    def on_response_complete(self) -> None:
        # Uvicorn's own timer stops at any byte, even one that begins no request.
        self._expect_headers(not self.pipeline and not self.transport.is_closing())
        super().on_response_complete()

    def data_received(self, data: bytes) -> None:
        self._unhandled += len(data)
        super().data_received(data)
        if self._unhandled > limits.HEAD and not self.transport.is_closing():
            logger.warning("%s sent too long a URL or headers", self.client and self.client[0])
            self.send_400_response(f"The URL and headers are over {limits.HEAD:,} bytes.")

    def on_body(self, body: bytes) -> None:
        self._unhandled = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._unhandled = 0
        super().on_message_complete()


def listen(host: str, port: int, has_key: bool, share_port: bool) -> socket.socket:
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except socket.gaierror as error:
        raise ValueError(f"--host {host!r} is not an address of this machine: {error}") from None
    family, *_, address = min(found, key=lambda each: each[0] != socket.AF_INET)
    if not has_key and not ipaddress.ip_address(address[0]).is_loopback:
        raise ValueError(
            f"Anyone who reaches {host} could read and delete every collection. Set MGKNN_API_KEY, "
            "MGKNN_READ_ONLY_API_KEY or both, or listen on 127.0.0.1."
        )
    listener = socket.create_server(address, family=family, reuse_port=share_port)
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # Or a client that stops reading would keep its place.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * _IDLE_SECONDS)
    return listener


@contextmanager
def alone_in(folder: Folder) -> Iterator[None]:
    """Two servers with no cluster would oust each other's writers, and answer from old versions."""
    folder.make("")
    with open(folder.show("lock"), "ab") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError(
                f"Another process serves {folder.url}. Several can share it with --scheduler."
            ) from None
        yield


def configured(
    application: ASGIApp, timeout: float, cert: str | None = None, key: str | None = None
) -> uvicorn.Server:
    """Once it is told to stop, the requests under way have `timeout` to finish."""
    config = uvicorn.Config(
        application,
        http=_BoundedProtocol,
        ws="none",
        lifespan="on",
        ssl_certfile=cert,
        ssl_keyfile=key,
        log_config=None,
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_IDLE_SECONDS,
        timeout_graceful_shutdown=math.ceil(timeout) + 1,
    )
    try:
        config.load()
    except OSError as error:
        raise ValueError(
            f"{cert} and {key} are not a certificate and its key, in PEM: {error}"
        ) from None
    return uvicorn.Server(config)


def run(server: uvicorn.Server, listener: socket.socket) -> None:
    """Until SIGTERM or Ctrl-C."""
    # A search takes the GIL back many times, and beside an upsert would wait 5 ms each time.
    sys.setswitchinterval(0.001)
    allocator.keep_freed(2**28)  # Faulting pages in would be a third of an upsert's time.
    gc.freeze()  # A full collection of all that is imported would stall every request.
    host, port = listener.getsockname()[:2]
    scheme, shown = "https" if server.config.ssl else "http", f"[{host}]" if ":" in host else host
    logger.info("Listening on %s://%s:%d", scheme, shown, port)
    with suppress(KeyboardInterrupt):  # Uvicorn raises the signal again once it has drained.
        server.run([listener])
