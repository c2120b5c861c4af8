"""A shard as bytes, on the wire and on a worker's disk.

It is the shard's arrays, the length of its Arrow table, and that table if it has one, each padded
to 64 bytes; then their XXH3 hash. It is a working copy for one cluster, and no format to keep.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import BinaryIO

import numpy as np
import xxhash

from mgknn import arrow
from mgknn.arrays import Array, to_host
from mgknn.cluster.protocol import messages
from mgknn.cluster.protocol.spec import Spec
from mgknn.search.block import Block

ALIGNMENT = 64
CHECKSUM_BYTES = 8
#: The allocator reuses buffers of this size, where larger ones are faulted in afresh each time.
_PIECE_BYTES = 2**23


def piece_bytes() -> int:
    """How much of a shard one message carries."""
    return min(_PIECE_BYTES, messages.MESSAGE_BYTES)


def extents(spec: Spec, shard: int) -> list[tuple[int, int]]:
    """Each array's offset and length in the file, and last those of the table's length."""
    start, stop = spec.span(shard)
    found, offset = [], 0
    for length in [*((stop - start) * column.nbytes for column in spec.columns), 8]:
        found.append((offset, length))
        offset += length + -length % ALIGNMENT
    return found


def file_size(spec: Spec, shard: int, file: BinaryIO) -> int | None:
    """When it is whole. None if it is still too short to say."""
    offset, length = extents(spec, shard)[-1]
    file.seek(offset)
    if len(field := file.read(length)) < length:
        return None
    table = int.from_bytes(field, "little")
    return offset + ALIGNMENT + table + -table % ALIGNMENT + CHECKSUM_BYTES


def table_pieces(table: arrow.Table | None) -> Iterator[Array]:
    """What follows the arrays, but for the checksum."""
    data = np.frombuffer(b"" if table is None else arrow.to_bytes(table.combine_chunks()), np.uint8)
    yield np.array([len(data)] + [0] * (ALIGNMENT // 8 - 1), "<u8").view(np.uint8)
    yield from _padded(data)


def _padded(array: Array) -> Iterator[Array]:
    flat = array.reshape(-1).view(np.uint8)
    for start in range(0, len(flat), piece_bytes()):
        yield to_host(flat[start : start + piece_bytes()])
    if len(flat) % ALIGNMENT:
        yield np.zeros(-len(flat) % ALIGNMENT, np.uint8)


def pieces(block: Block) -> Iterator[Array]:
    """A shard's file as successive arrays of bytes."""
    checksum, short = xxhash.xxh3_64(), []
    for part in [*map(_padded, block.arrays), table_pieces(block.table)]:
        for piece in part:
            checksum.update(piece.data)
            # Each piece costs a call, so the short ones go together.
            if len(piece) <= ALIGNMENT:
                short.append(piece)
                continue
            yield from [np.concatenate(short), piece] if short else [piece]
            short = []
    yield np.concatenate([*short, np.frombuffer(checksum.digest(), np.uint8)])


def opened(spec: Spec, shard: int, data: Array) -> Block:
    """A whole file's rows, which share its memory."""
    *arrays, (offset, length) = extents(spec, shard)
    rows, *payload = (
        data[start : start + size].view(column.dtype).reshape(-1, *column.shape)
        for (start, size), column in zip(arrays, spec.columns, strict=True)
    )
    size = int(data[offset : offset + length].view("<u8")[0])
    table = arrow.from_bytes(data[offset + ALIGNMENT :][:size]) if size else None
    return Block(rows, dict(zip(spec.payload, payload, strict=True)), table)
