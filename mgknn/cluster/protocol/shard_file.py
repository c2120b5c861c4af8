"""A shard as bytes, on the wire and on a worker's disk.

It is the shard's arrays, each padded to 64 bytes, then their XXH3 hash: a working copy for one
running cluster, and no format to keep.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import xxhash

from mgknn.arrays import Array, to_host
from mgknn.cluster.protocol import messages
from mgknn.cluster.protocol.spec import Spec
from mgknn.search.block import Block

_ALIGNMENT = 64
CHECKSUM_BYTES = 8
#: The allocator reuses buffers of this size, where larger ones are faulted in afresh each time.
_PIECE_BYTES = 2**23


def piece_bytes() -> int:
    """How much of a shard one message carries."""
    return min(_PIECE_BYTES, messages.MESSAGE_BYTES)


def extents(spec: Spec, shard: int) -> list[tuple[int, int]]:
    """Each array's offset and length in the file, and last the checksum's."""
    start, stop = spec.span(shard)
    found, offset = [], 0
    for length in [*((stop - start) * column.nbytes for column in spec.columns), CHECKSUM_BYTES]:
        found.append((offset, length))
        offset += length + -length % _ALIGNMENT
    return found


def file_size(spec: Spec, shard: int) -> int:
    return sum(extents(spec, shard)[-1])


def pieces(block: Block) -> Iterator[Array]:
    """A shard's file as successive arrays of bytes."""
    checksum = xxhash.xxh3_64()
    for array in block.arrays:
        flat = array.reshape(-1).view(np.uint8)
        starts = range(0, len(flat), piece_bytes())
        padding = [np.zeros(-len(flat) % _ALIGNMENT, np.uint8)] * bool(len(flat) % _ALIGNMENT)
        for piece in [*(flat[start : start + starts.step] for start in starts), *padding]:
            piece = to_host(piece)
            checksum.update(piece.data)
            yield piece
    yield np.frombuffer(checksum.digest(), np.uint8)
