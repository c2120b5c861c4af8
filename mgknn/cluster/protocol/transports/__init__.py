"""How bytes move: NCCL groups and their rule, UCX's device buffers, and guards for TLS and UCX."""

from mgknn.cluster.protocol.transports import tls, ucx


def make_safe() -> None:
    """Guard this process against the known faults of its transports. Repeating it is harmless."""
    tls.make_safe()
    ucx.make_safe()
