"""Which transport a batch takes. Pure: no clock, no I/O."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from mgknn.errors import Refusal

#: Under ``auto``, smaller batches go over Dask's comms, which need one round trip and not two.
LEAST_BATCH = 4096


@dataclass(frozen=True)
class Offer:
    """What one worker can bring to a group, and what its operator allows. It owns nothing."""

    host: str
    #: Its GPU's identity.
    gpu: str = ""
    #: Why it cannot or may not take part.
    obstacle: str = ""
    trusts_fabric: bool = False
    #: What its NCCL was set up for by an earlier group, and stays so until its process ends.
    bound: Fabric | None = None


@dataclass(frozen=True)
class Fabric:
    """What a group runs on: a decision of `fabric_for`, which owns nothing."""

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
    bound = {worker: offer.bound for worker, offer in offers.items() if offer.bound}
    cut_off = [worker for worker in bound if bound[worker].loopback and not one_host]
    # Ranks that have once shared a GPU go on talking through sockets.
    slow = shared or any(each.shared_gpus for each in bound.values())
    if mode == "auto" and (slow or cut_off or not (one_host or trusted)):
        return None
    if cut_off:
        raise Refusal(
            f"mgknn.exchange is 'nccl' and the workers are on several hosts, but on worker "
            f"{cut_off[0]} an earlier group bound NCCL to the loopback interface for good. Restart "
            "that host's workers, with mgknn.trusted-fabric or NCCL_SOCKET_IFNAME set."
        )
    return Fabric(loopback=one_host and not trusted, shared_gpus=shared)


def unencrypted(transport: str) -> str:
    return (
        f"the cluster requires encryption, and {transport} bypasses TLS. The operator can allow "
        "that with the setting mgknn.allow-unencrypted."
    )
