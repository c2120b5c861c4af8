"""How one version follows from the last. Pure: no clock, no I/O."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mgknn.arrays import Array
from mgknn.live.writes import Receipt
from mgknn.storage.versions import Deletions, Segment, Version, new_name

#: Receipts that a version carries, and so the most writes in one commit.
MOST_RECEIPTS = 64
#: A run of deletions this short always takes in the next.
_SHORT_RUN = 128


def following(version: Version) -> Version:
    return replace(version, serial=version.serial + 1, stamp=new_name())


def written(
    version: Version,
    segment: Segment | None,
    deleted: Array,
    schema: Any,
    receipts: Mapping[str, Receipt],
    now: float,
) -> Version:
    """With a new segment after the others, and without the rows at the ascending `deleted`."""
    every = sorted([*version.receipts.items(), *receipts.items()], key=lambda each: each[1][0])
    dropped = [serial for _, (serial, *_) in every[:-MOST_RECEIPTS]]
    new = replace(
        following(version),
        receipts={token: tuple(receipt) for token, receipt in every[-MOST_RECEIPTS:]},  # type: ignore[misc]
        forgotten=max([version.forgotten, *dropped]),
    )
    if segment is None and not len(deleted):
        return new
    return replace(
        new,
        number=version.number + 1,
        n_positions=segment.stop if segment else version.n_positions,
        schema=schema,
        segments=(*version.segments, segment) if segment else version.segments,
        deleted=_with_run(version.deleted, deleted) if len(deleted) else version.deleted,
        written=now,
    )


def _with_run(runs: tuple[Deletions, ...], positions: Array) -> tuple[Deletions, ...]:
    """Each run is over twice as long as the next. So there are few, and a position is written
    again only a few times."""
    while runs and len(runs[-1].positions) <= max(_SHORT_RUN, 2 * len(positions)):
        positions = np.sort(np.concatenate([runs[-1].positions, positions]), kind="stable")
        runs = runs[:-1]
    return (*runs, Deletions(new_name(), positions))


def merged(
    version: Version, old: Sequence[Segment], new: Segment | None, dropped: Array
) -> Version | None:
    """With `new` for the successive `old`, whose rows at `dropped` it lacks; None if they are gone.

    Rows that were deleted during the merge stay deleted, since they keep their positions.
    """
    names = [segment.name for segment in version.segments]
    if not {segment.name for segment in old} <= {*names}:
        return None
    first, runs = names.index(old[0].name), []
    for run in version.deleted:
        if len(dropped) and len(run.between(dropped[0], dropped[-1] + 1)):
            left = np.setdiff1d(run.positions, dropped, assume_unique=True)
            run = run if len(left) == len(run.positions) else Deletions(new_name(), left)
        runs += [run] * bool(len(run.positions))
    before, after = version.segments[:first], version.segments[first + len(old) :]
    segments = (*before, new, *after) if new else (*before, *after)
    return replace(following(version), segments=segments, deleted=tuple(runs))
