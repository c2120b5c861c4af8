"""Keeping one broken TLS connection from breaking the next.

Python does not empty OpenSSL's error queue before it reads or writes (python/cpython#148594), and
newer OpenSSL leaves a broken pipe in it. The next healthy connection on that event loop then fails
too. If that is a worker's, Dask closes the worker for good.
"""

from __future__ import annotations

import functools
import ssl
from contextlib import suppress

from tornado.iostream import SSLIOStream


@functools.cache
def make_safe() -> None:
    """Have every stream empty the queue as it closes, which a failed one does at once."""
    original, context = SSLIOStream.close_fd, ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)

    @functools.wraps(original)
    def close_fd(stream: SSLIOStream) -> None:
        # Python has no call to empty it, but does so when it raises an SSLError.
        with suppress(ssl.SSLError):
            context.set_ciphers("no such cipher")
        original(stream)

    SSLIOStream.close_fd = close_fd  # type: ignore[method-assign, assignment]
