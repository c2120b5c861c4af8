"""A shard as bytes, on the wire and on a worker's disk.

It is the shard's arrays, the length of its Arrow table, and that table if it has one, each padded
to 64 bytes; then their XXH3 hash. It is a working copy for one cluster, and no format to keep.

Of sparse rows only the offsets are among those arrays. The count of their values follows the
table's length, and their columns and values follow the table.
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
from mgknn.search.sparse_rows import SparseRows, is_sparse

ALIGNMENT = 64
CHECKSUM_BYTES = 8
#: The allocator reuses buffers of this size, where larger ones are faulted in afresh each time.
_PIECE_BYTES = 2**23


def piece_bytes() -> int:
    """How much of a shard one message carries."""
    return min(_PIECE_BYTES, messages.MESSAGE_BYTES)


def extents(spec: Spec, shard: int) -> list[tuple[int, int]]:
    """Each array's offset and length in the file, and last those of the two counts."""
    start, stop = spec.span(shard)
    found, offset = [], 0
    rows, *payload = ((stop - start) * column.nbytes for column in spec.columns)
    for length in [8 * (stop - start + 1) if spec.rows.sparse else rows, *payload, 16]:
        found.append((offset, length))
        offset += length + -length % ALIGNMENT
    return found


def file_size(spec: Spec, shard: int, file: BinaryIO) -> int | None:
    """When it is whole. None if it is still too short to say."""
    offset, length = extents(spec, shard)[-1]
    file.seek(offset)
    if len(field := file.read(length)) < length:
        return None
    return _rest(spec, offset, field)[-1][0] + CHECKSUM_BYTES


def _rest(spec: Spec, offset: int, counts: bytes) -> list[tuple[int, int]]:
    """From the counts at `offset`: the extents of the table, columns and values, and of nothing."""
    (table, n_values), found = np.frombuffer(counts, "<u8").tolist(), []
    offset += ALIGNMENT
    for length in table, 4 * n_values, spec.rows.dtype.itemsize * n_values, 0:
        found.append((offset, length))
        offset += length + -length % ALIGNMENT
    return found


def table_pieces(table: arrow.Table | None, n_values: int = 0) -> Iterator[Array]:
    """The two counts, and the table."""
    data = np.frombuffer(b"" if table is None else arrow.to_bytes(table.combine_chunks()), np.uint8)
    yield np.array([len(data), n_values] + [0] * (ALIGNMENT // 8 - 2), "<u8").view(np.uint8)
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
    first, *rest = block.rows.arrays if is_sparse(block.rows) else [block.rows]
    table = table_pieces(block.table, len(rest[0]) if rest else 0)
    for part in [*map(_padded, [first, *block.payload.values()]), table, *map(_padded, rest)]:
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
    rest = _rest(spec, offset, data[offset : offset + length].tobytes())
    rows, *payload, table, columns, values, _ = (data[at : at + n] for at, n in [*arrays, *rest])
    if (kind := spec.rows).sparse:
        rows = SparseRows(
            rows.view(np.int64), columns.view(np.int32), values.view(kind.dtype), kind.shape[0]
        )
    else:
        rows = rows.view(kind.dtype).reshape(-1, *kind.shape)
    named = {
        name: array.view(column.dtype).reshape(-1, *column.shape)
        for (name, column), array in zip(spec.payload.items(), payload, strict=True)
    }
    return Block(rows, named, arrow.from_bytes(table) if len(table) else None)
