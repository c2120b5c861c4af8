"""Which transport a batch takes. Pure: no clock, no I/O."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from mgknn.errors import Refusal

#: Under ``auto``, smaller batches go over Dask's comms, which need one round trip and not two.
LEAST_BATCH = 4096


@dataclass(frozen=True)
class Offer:
    """What one worker can bring to a group, and what its operator allows."""

    host: str
    #: Its GPU's identity.
    gpu: str = ""
    #: Why it cannot or may not take part.
    obstacle: str = ""
    trusts_fabric: bool = False


@dataclass(frozen=True)
class Fabric:
    """What a group runs on."""

    #: Whether NCCL is to keep off the network.
    loopback: bool
    shared_gpus: bool


def worth_asking(mode: str, device: str, n_queries: int, n_workers: int) -> bool:
    """The part of the rule that a caller can apply."""
    likely = device != "cpu" and n_queries >= LEAST_BATCH and n_workers > 1
    return mode == "nccl" or (mode == "auto" and likely)


def fabric_for(mode: str, offers: Mapping[str, Offer]) -> Fabric | None:
    """None if ``auto`` should keep to Dask's comms. ``nccl`` gets a group or a refusal."""
    for worker, offer in offers.items():
        if offer.obstacle and mode == "nccl":
            raise Refusal(f"mgknn.exchange is 'nccl', but on worker {worker} {offer.obstacle}")
        if offer.obstacle:
            return None
    one_host = len({offer.host for offer in offers.values()}) == 1
    trusted = all(offer.trusts_fabric for offer in offers.values())
    shared = len({offer.gpu for offer in offers.values()}) < len(offers)
    if mode == "auto" and (shared or not (one_host or trusted)):
        return None
    return Fabric(loopback=one_host and not trusted, shared_gpus=shared)


def unencrypted(transport: str) -> str:
    return (
        f"the cluster requires encryption, and {transport} bypasses TLS. The operator can allow "
        "that with the setting mgknn.allow-unencrypted."
    )
