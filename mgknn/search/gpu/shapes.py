"""The compile-time shapes of the two tensor-core kernels. No GPU is involved."""

from __future__ import annotations

from dataclasses import dataclass

QUERY_BLOCK = 256
_ROW_CHUNK_BYTES = 128 * 128
_QUERY_CHUNK_BYTES = QUERY_BLOCK * 128


@dataclass(frozen=True)
class Shape:
    kernel: str
    threads: int
    width: int
    stages: int
    #: Whether a block keeps its queries, rather than fetching them with every tile.
    resident: bool
    shared_bytes: int

    @property
    def chunks(self) -> int:
        return -(-self.width // 64)

    @property
    def defines(self) -> dict[str, int]:
        ring = {"STAGES": self.stages, "RESIDENT": int(self.resident)}
        return {"QUERY_BLOCK": QUERY_BLOCK, "STEPS": -(-self.width // 16), **ring}


def shape_for(architecture: str, width: int) -> Shape | None:
    """None if the GPU is older than sm_80."""
    chunks = -(-width // 64)
    if architecture == "sm_90a":
        resident = chunks <= 4
        stages = (8 if chunks <= 2 else 6) if resident else 4
        queries = (chunks if resident else stages) * _QUERY_CHUNK_BYTES
        # 2 KiB more hold the barriers and let the operands start on a 1 KiB boundary.
        shared = 2048 + queries + stages * _ROW_CHUNK_BYTES
        return Shape("scan_wgmma", 640, width, stages, resident, shared)
    if int(architecture.removeprefix("sm_")) < 80:
        return None
    if chunks <= 2:
        return Shape("scan_mma", 256, width, 4, True, 4 * _ROW_CHUNK_BYTES)
    return Shape("scan_mma", 256, width, 2, False, 2 * (_ROW_CHUNK_BYTES + _QUERY_CHUNK_BYTES))
