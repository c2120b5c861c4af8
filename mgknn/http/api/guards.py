"""Who may ask, and how much may be under way."""

from __future__ import annotations

import hashlib
import hmac
import re
from collections.abc import Iterator
from contextlib import contextmanager

from starlette.datastructures import Headers

from mgknn.http import limits
from mgknn.http.api.table import Access
from mgknn.http.limits import Rejection

_LOOPBACK = re.compile(r"(localhost|127(\.\d+){3}|0\.0\.0\.0|\[::1\])(:\d+)?", re.IGNORECASE)


def _digest(key: bytes) -> bytes:
    """Of one length, so that a comparison does not tell a key's."""
    return hashlib.sha256(key).digest()


class Keys:
    def __init__(self, full: str | None, read_only: str | None) -> None:
        given = (Access.WRITE, full), (Access.READ, read_only)
        self._digests = {access: _digest(key.encode()) for access, key in given if key}

    def __bool__(self) -> bool:
        return bool(self._digests)

    def check(self, headers: Headers, needed: Access) -> None:
        if needed == Access.ANYONE:
            return
        if not self:
            # Any site that is open in a browser can send requests to the loopback interface, and
            # sends no Origin if it has pointed its own name there.
            if "origin" in headers or not _LOOPBACK.fullmatch(headers.get("host", "localhost")):
                raise Rejection(
                    "Unless the server has an API key, it refuses web pages, and any Host but "
                    "localhost and the loopback addresses.",
                    403,
                )
            return
        scheme, _, token = headers.get("authorization", "").partition(" ")
        sent = headers.get("api-key") or (token.strip() if scheme.lower() == "bearer" else "")
        digest = _digest(sent.encode("latin-1"))
        granted = [each for each, key in self._digests.items() if hmac.compare_digest(digest, key)]
        if not granted:
            raise Rejection("Send a valid key, as api-key or as Authorization: Bearer.", 401)
        if max(granted) < needed:
            raise Rejection("Forbidden: this key may only read.", 403)


class Admission:
    def __init__(self, most_requests: int, largest_body: int) -> None:
        self._most_requests, self._largest_body = most_requests, largest_body
        self.requests, self.bytes = 0, 0

    @contextmanager
    def place(self) -> Iterator[Place]:
        if self.requests >= self._most_requests:
            raise Rejection(f"{self.requests} requests are under way. Try again shortly.", 429)
        self.requests += 1
        place = Place(self)
        try:
            yield place
        finally:
            self.requests -= 1
            self.bytes -= place.size

    def check_size(self, size: int) -> None:
        if size > self._largest_body:
            raise Rejection(f"The body is over {self._largest_body:,} bytes. Split it.", 413)

    def check_room(self) -> None:
        if self.bytes >= limits.BODIES * self._largest_body:
            raise Rejection("Too many large requests are under way. Try again shortly.", 429)


class Place:
    """The bytes of one request: its body as it arrives, whatever was announced, and its reply."""

    def __init__(self, admission: Admission) -> None:
        self._admission, self._chunks, self.size = admission, list[bytes](), 0

    def hold(self, size: int) -> None:
        """Small requests always pass, so that uploads shut out no query."""
        if size and self.size + size > limits.HEAD:
            self._admission.check_room()
        self._admission.bytes += size
        self.size += size

    def add(self, chunk: bytes) -> None:
        self._admission.check_size(self.size + len(chunk))
        self.hold(len(chunk))
        self._chunks.append(chunk)

    def body(self) -> bytes:
        chunks, self._chunks = self._chunks, []
        return b"".join(chunks)
