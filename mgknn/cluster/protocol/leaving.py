"""What a closing nanny, or a closing worker that has none, owes the others."""

from __future__ import annotations

import glob
from contextlib import suppress
from pathlib import Path
from typing import Any

from mgknn.cluster.protocol import dask_internals
from mgknn.cluster.protocol.calls import Channel
from mgknn.cluster.protocol.faults import Fault
from mgknn.settings import Limits


async def hand_over(node: Any, folder: Path, limits: Limits) -> None:
    """Before a seat closes, wait until the catalog has moved any last copies off it."""
    # Unlike Path.glob, this passes over an index that is being deleted.
    if glob.glob("*/*", root_dir=folder):
        with suppress(Fault):
            channel = Channel(node, dask_internals.scheduler_address(node), limits, connect=0.5)
            await channel.call("leave", node.address)
