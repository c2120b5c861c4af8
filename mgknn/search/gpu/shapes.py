"""The compile-time shapes of the two tensor-core kernels. No GPU is involved."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

QUERY_BLOCK = 256
_ROW_CHUNK_BYTES = 128 * 128
_QUERY_CHUNK_BYTES = QUERY_BLOCK * 128


@dataclass(frozen=True)
class Shape:
    kernel: str
    threads: int
    #: Whether the values are int8, rather than fp16, and the bytes of one row of them.
    integers: bool
    row_bytes: int
    stages: int
    #: Whether a block keeps its queries, rather than fetching them with every tile.
    resident: bool
    shared_bytes: int
    #: Whether tiles have centres of their own, and so each needs its own queries.
    grouped: bool
    #: If each byte is eight bits rather than an int8: their metric.
    bits_of: str = ""

    @property
    def chunks(self) -> int:
        return -(-self.row_bytes // 128)

    @cached_property
    def defines(self) -> dict[str, object]:
        ring = {"STAGES": self.stages, "RESIDENT": int(self.resident)}
        row = {"INTEGERS": int(self.integers), "STEPS": -(-self.row_bytes // 32)}
        bits = {"PACKED": 1, "METRIC": self.bits_of.upper()} if self.bits_of else {}
        return {"QUERY_BLOCK": QUERY_BLOCK, "GROUPED": int(self.grouped), **row, **ring, **bits}


def has_tensor_cores(architecture: str) -> bool:
    """Those of sm_80 and later."""
    return int(architecture.removeprefix("sm_").removesuffix("a")) >= 80


def shape_for(architecture: str, width: int, integers: bool, grouped: bool = False) -> Shape:
    row = integers, width if integers else 2 * width
    chunks = -(-row[1] // 128)
    if architecture == "sm_90a":
        resident = chunks <= 4 and not grouped
        stages = (8 if chunks <= 2 else 6) if resident else 4
        queries = (chunks if resident else stages) * _QUERY_CHUNK_BYTES
        # 2 KiB more hold the barriers and let the operands start on a 1 KiB boundary.
        shared = 2048 + queries + stages * _ROW_CHUNK_BYTES
        return Shape("scan_wgmma", 640, *row, stages, resident, shared, grouped)
    if chunks <= 4 and not grouped:
        # A stage has every chunk of a tile, or from three chunks on, of half a tile.
        stage = chunks * _ROW_CHUNK_BYTES // (1 if chunks <= 2 else 2)
        stages = min(4, 6 * _ROW_CHUNK_BYTES // stage)
        return Shape("scan_mma", 256, *row, stages, True, stages * stage, False)
    shared = 2 * (_ROW_CHUNK_BYTES + _QUERY_CHUNK_BYTES)
    return Shape("scan_mma", 256, *row, 2, False, shared, grouped)
