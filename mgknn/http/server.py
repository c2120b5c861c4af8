"""The process: its socket, its TLS, and its end."""

from __future__ import annotations

import gc
import ipaddress
import logging
import math
import socket
import sys
from contextlib import suppress

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from mgknn.http import limits

logger = logging.getLogger("mgknn.http")

#: Longer than clients and load balancers keep an idle connection, so that they close it first.
_IDLE_SECONDS = 75


class _BoundedProtocol(HttpToolsProtocol):
    """httptools would gather headers without end."""

    _unhandled = 0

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
    return socket.create_server(address, family=family, reuse_port=share_port)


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
    # A search takes the GIL back many times, and would wait 5 ms for a busy event loop each time.
    sys.setswitchinterval(0.0005)
    gc.freeze()  # A full collection of all that is imported would stall every request.
    host, port = listener.getsockname()[:2]
    scheme, shown = "https" if server.config.ssl else "http", f"[{host}]" if ":" in host else host
    logger.info("Listening on %s://%s:%d", scheme, shown, port)
    with suppress(KeyboardInterrupt):  # Uvicorn raises the signal again once it has drained.
        server.run([listener])
