"""What a closing nanny, or a closing worker that has none, owes the others."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from mgknn.cluster.protocol import dask_internals
from mgknn.cluster.protocol.calls import Channel
from mgknn.cluster.protocol.faults import Fault
from mgknn.settings import Limits


async def hand_over(node: Any, limits: Limits) -> None:
    """Wait until the catalog has moved any last copies off this node."""
    # With no scheduler in reach, nobody could be told to take them.
    with suppress(Fault):
        channel = Channel(node, dask_internals.scheduler_address(node), limits, connect=0.5)
        await channel.call("leave", node.address)
