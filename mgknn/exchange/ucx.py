"""Guarding a process against UCXX's crashes."""

import sys

from mgknn.exchange import handshake, listeners


def make_safe() -> None:
    """If this process uses UCX. Repeating it is harmless."""
    if "ucxx" in sys.modules:
        handshake.patch()
    if comms := sys.modules.get("distributed_ucxx.ucxx"):
        listeners.patch(comms.UCXXListener)
