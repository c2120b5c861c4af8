"""Many queries at once, as Arrow IPC streams."""

from __future__ import annotations

import struct
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mgknn import arrow
from mgknn.arrays import Array
from mgknn.http import limits, models
from mgknn.http.collections.view import View, as_float32
from mgknn.http.limits import Rejection

MEDIA_TYPE = "application/vnd.apache.arrow.stream"


def _field(data: Any, table: int, number: int) -> int | None:
    """Where a FlatBuffers table's field leads, if it has that field."""
    slots = table - struct.unpack_from("<i", data, table)[0]
    if (slot := 4 + 2 * number) >= struct.unpack_from("<H", data, slots)[0]:
        return None
    offset = struct.unpack_from("<H", data, slots + slot)[0]
    return table + offset + struct.unpack_from("<I", data, table + offset)[0] if offset else None


def _is_plain_batch(message: Any) -> bool:
    """A compressed one could expand without limit, and Arrow does not tell before it has."""
    if message.type != "record batch" or message.metadata_version < pa.ipc.MetadataVersion.V5:
        return False
    header = _field(data := message.metadata, struct.unpack_from("<I", data)[0], 2)
    return header is not None and _field(data, header, 3) is None


def _is_vector(held: Any) -> bool:
    is_list = pa.types.is_list, pa.types.is_large_list, pa.types.is_fixed_size_list
    return any(test(held) for test in is_list) and pa.types.is_floating(held.value_type)


def _queries(view: View, body: bytes) -> Array:
    parts = [np.empty((0, view.width), np.float32)]
    try:
        messages = pa.ipc.MessageReader.open_stream(pa.py_buffer(body))
        schema = pa.ipc.read_schema(messages.read_next_message())
        if len(schema) != 1 or not _is_vector(schema.types[0]):
            raise Rejection("The stream must have one column, of lists of floats.")
        for message in messages:
            if not _is_plain_batch(message):
                raise Rejection("Compression and Arrow's formats before 1.0 are not supported.")
            (column := pa.ipc.read_record_batch(message, schema).column(0)).validate(full=True)
            if len(column) > len(body):
                raise Rejection("A vector must not be empty.")
            for width in pc.list_value_length(column).fill_null(0).unique().to_pylist():
                view.check_width(width)
            numbers = column.flatten().to_numpy(zero_copy_only=False)
            parts.append(as_float32(numbers).reshape(-1, view.width))
    except (pa.ArrowException, OSError, EOFError, StopIteration, struct.error) as error:
        raise Rejection(f"The body is not an Arrow IPC stream. {error}") from None
    return parts[1] if len(parts) == 2 else np.concatenate(parts)


def answer(view: View, body: bytes, options: models.ArrowOptions) -> memoryview:
    """A row for each point found, by query and then nearest first."""
    queries = _queries(view, body)
    limits.check(len(queries) * options.limit, limits.ARROW_HITS, "points in a reply")
    text = options.filter
    given = None if text is None else models.decode(text.encode(), models.Filter)
    wanted = view.columns(options.with_payload, False)
    scores, rows, points = view.nearest(queries, options.limit, view.where(given), wanted)
    (integers, uuids), at = view.ids.split(points[arrow.ID].cast(view.ids.held)), rows.ravel()
    columns = {
        "query": np.arange(len(rows)).repeat(rows.shape[1]),
        "id": integers.take(at),
        "uuid": uuids.take(at).cast(pa.string()),
        "score": scores.ravel(),
    }
    if options.with_payload:
        payloads = view.layout.payloads(points).cast(pa.large_string())
        size = pc.binary_length(payloads).to_numpy()[at].sum()
        limits.check(size, limits.PAYLOAD_BYTES, "bytes of payloads in a reply")
        columns["payload"] = payloads.take(at).cast(pa.string())
    table = pa.table(columns)
    with pa.ipc.new_stream(sink := pa.BufferOutputStream(), table.schema) as writer:
        writer.write_table(table)
    return memoryview(sink.getvalue()).cast("B")
