"""A shard as bytes, on the wire and on a worker's disk.

It is the shard's arrays, each padded to 64 bytes, then their CRC-32: a working copy for one running
cluster, and no format to keep.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterator

import numpy as np

from mgknn.arrays import Array, to_host
from mgknn.cluster.protocol import messages
from mgknn.cluster.protocol.messages import Spec
from mgknn.search.block import Block

_ALIGNMENT = 64


def extents(spec: Spec, shard: int) -> list[tuple[int, int]]:
    """Each array's offset and length in the file, and last the checksum's."""
    start, stop = spec.span(shard)
    found, offset = [], 0
    for length in [*((stop - start) * column.nbytes for column in spec.columns), 4]:
        found.append((offset, length))
        offset += length + -length % _ALIGNMENT
    return found


def file_size(spec: Spec, shard: int) -> int:
    return sum(extents(spec, shard)[-1])


def pieces(block: Block) -> Iterator[Array]:
    """A shard's file as successive arrays of bytes."""
    checksum = 0
    for array in block.arrays:
        flat = array.reshape(-1).view(np.uint8)
        starts = range(0, len(flat), messages.MESSAGE_BYTES)
        padding = [np.zeros(-len(flat) % _ALIGNMENT, np.uint8)] * bool(len(flat) % _ALIGNMENT)
        for piece in [*(flat[start : start + starts.step] for start in starts), *padding]:
            piece = to_host(piece)
            checksum = zlib.crc32(piece, checksum)
            yield piece
    yield np.array([checksum], "<u4").view(np.uint8)
