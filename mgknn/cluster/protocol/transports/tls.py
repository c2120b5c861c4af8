"""Guards against two ways in which a peer's death does lasting harm over TLS.

Python does not empty OpenSSL's error queue before it reads or writes (python/cpython#148594), and
newer OpenSSL leaves a broken pipe in it. The next healthy connection on that event loop then fails
too. If that is a worker's, Dask closes the worker for good.

Tornado raises a ValueError for a connection that is reset just before its handshake. Dask tries
again only after an OSError, so a client would never find a restarted scheduler.
"""

from __future__ import annotations

import functools
import ssl
from contextlib import suppress
from typing import Any

from tornado.iostream import IOStream, SSLIOStream, StreamClosedError


@functools.cache
def make_safe() -> None:
    _empty_the_queue_on_closing()
    _report_a_reset_as_closed()


def _empty_the_queue_on_closing() -> None:
    """A stream that has failed closes at once."""
    original, context = SSLIOStream.close_fd, ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)

    @functools.wraps(original)
    def close_fd(stream: SSLIOStream) -> None:
        # Python has no call to empty it, but does so when it raises an SSLError.
        with suppress(ssl.SSLError):
            context.set_ciphers("no such cipher")
        original(stream)

    SSLIOStream.close_fd = close_fd  # type: ignore[method-assign, assignment]


def _report_a_reset_as_closed() -> None:
    original = IOStream.start_tls

    @functools.wraps(original)
    def start_tls(stream: IOStream, *arguments: Any, **options: Any) -> Any:
        if stream.closed():
            raise StreamClosedError(stream.error)
        return original(stream, *arguments, **options)

    IOStream.start_tls = start_tls  # type: ignore[method-assign, assignment]
