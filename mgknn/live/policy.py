"""Which segments to merge next. Pure: no clock, no I/O.

Each merge leaves a row in a segment that is larger by a fixed share, so a row is written again only
a logarithmic number of times.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from mgknn.storage.versions import Segment, Version

#: Up to so many bytes a segment is small: it fits one message, and a merge that makes it is quick.
SMALL_BYTES = 2**25
#: A segment is written again once it has lost this share of its rows.
_MOST_DELETED = 1 / 4


class _Rule(NamedTuple):
    """A run of `fewest` segments or more is merged if it has at most `most_bytes`, and its
    largest is at most `lopsided` times all the others."""

    fewest: int
    most_bytes: float
    lopsided: float


_ANY = float("inf")
_WHILE_WRITING = _Rule(4, 2**20, _ANY), _Rule(8, _ANY, 1 / 2)
#: A merge needs room for the rows twice, so vast ones wait until they are worth more.
_AT_REST = *_WHILE_WRITING, _Rule(2, 2**22, _ANY), _Rule(2, 2**32, 8)


def next_merge(
    version: Version, busy: Collection[str], *, small: bool, at_rest: bool
) -> tuple[Segment, ...]:
    """Successive segments, none of them `busy`, that come to a `small` one or else to a larger."""
    segments, rules = version.segments, _AT_REST if at_rest else _WHILE_WRITING
    ends, counts = (
        np.array([(s.start, s.stop) for s in segments]).reshape(-1, 2),
        [s.n_rows for s in segments],
    )
    before = sum((run.positions.searchsorted(ends) for run in version.deleted), 0 * ends)
    lost = ((before[:, 1] - before[:, 0]) / counts).tolist()
    sizes = [segment.nbytes * (1 - share) for segment, share in zip(segments, lost, strict=True)]
    best: tuple[Segment, ...] = ()
    if not small and sum(sizes) <= SMALL_BYTES:
        return best
    for first in range(len(segments)):
        total = largest = 0.0
        for last in range(first, len(segments)):
            total, largest = total + sizes[last], max(largest, sizes[last])
            if segments[last].name in busy or (small and total > SMALL_BYTES):
                break
            count, rest = last + 1 - first, max(1, total - largest)
            worth = any(
                count >= rule.fewest
                and total <= rule.most_bytes
                and largest <= rule.lopsided * rest
                for rule in rules
            )
            # Those of a few rows soon go with their neighbours anyway.
            worn = count == 1 and lost[last] > _MOST_DELETED and (at_rest or not small)
            if (worth or worn) and count > len(best) and small == (total <= SMALL_BYTES):
                best = segments[first : last + 1]
    return best
