"""What one request may ask for, and the error that turns it down. docs/http.md lists the limits."""

from __future__ import annotations

#: Bytes of a request's line and headers.
HEAD = 2**16
#: The bodies and replies in flight may add up to about so many of the largest body.
BODIES = 8
#: Points that a request writes or names, and ``offset + limit``.
POINTS = 10_000
#: Searches in a batch of JSON.
SEARCHES = 1_000
#: Points in a reply of JSON, and of Arrow.
HITS, ARROW_HITS = 100_000, 2**22
#: Elements of the vectors that a request fetches.
ELEMENTS = 2**23
#: Bytes of the payloads in a reply, and bytes that one change may add to payloads.
PAYLOAD_BYTES = 2**28
#: JSON values in the payloads of one request, and those that one change may merge into payloads.
PAYLOAD_VALUES, ADDED_VALUES = 2**21, 2**23
#: Opening brackets and braces in any body but an upsert's.
BRACKETS = 2**18
#: Levels of a payload, of a key and of a filter.
DEPTH = 64
CONDITIONS, FILTER_VALUES, KEYS = 1_000, 100_000, 1_000
MMR_CANDIDATES = 1_000
WIDTH = 65_536
#: Collections and aliases, together.
NAMES = 1_000


class Rejection(ValueError):
    """A request that is not carried out, with the status of its reply."""

    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status


def check(amount: int, limit: int, what: str) -> None:
    if amount > limit:
        raise Rejection(f"Too many {what}: the limit is {limit:,}. Split or simplify the request.")
