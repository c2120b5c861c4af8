"""The compile-time shape of ``kernels/scan_wgmma.cu`` for a given width."""

from __future__ import annotations

QUERY_BLOCK = 256
_ROW_CHUNK_BYTES = 128 * 128
_QUERY_CHUNK_BYTES = QUERY_BLOCK * 128


class WgmmaShape:
    threads = 640

    def __init__(self, width: int) -> None:
        self.chunks = -(-width // 64)
        resident = self.chunks <= 4
        stages = (8 if self.chunks <= 2 else 6) if resident else 4
        self.defines = {
            "QUERY_BLOCK": QUERY_BLOCK,
            "STEPS": -(-width // 16),
            "STAGES": stages,
            "RESIDENT": int(resident),
        }
        query_chunks = self.chunks if resident else stages
        # 2 KiB more hold the barriers and let the operands start on a 1 KiB boundary.
        self.shared_bytes = 2048 + query_chunks * _QUERY_CHUNK_BYTES + stages * _ROW_CHUNK_BYTES
