"""Upserts, deletions and changes to payloads. Each is one write to the index."""

from __future__ import annotations

from collections.abc import Sequence

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import json

from mgknn.arrays import Array
from mgknn.filters.tree import And, Filter
from mgknn.http import limits, models
from mgknn.http.collections.view import View, as_float32, normalised
from mgknn.http.limits import Rejection
from mgknn.http.payloads import derived
from mgknn.http.payloads.edits import Edit
from mgknn.http.payloads.keys import Path

_decode_named = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_LISTS = json.ParseOptions(pa.schema({"v": pa.list_(pa.float64())}))
_BLOCK_BYTES = 2**19
_NOT_DENSE = (
    "A vector must be a list of numbers. Sparse vectors and multivectors are not supported."
)


def _text(raw: msgspec.Raw) -> str:
    return "{}" if (text := str(raw, "utf-8")) == "null" else text


def _numbers(view: View, raw: msgspec.Raw, name: str) -> bytes:
    """Those of one vector, as JSON on one line."""
    named = _decode_named(text) if (text := bytes(raw)).startswith(b"{") else {name: text}
    if not named:
        raise Rejection("A point without a vector is not supported.")
    if len(named) > 1:
        raise Rejection("Several vectors a point, sparse vectors and inference are not supported.")
    for each in named:
        view.check_vector_name(each)
    if not (text := bytes(named[view.vector])).startswith(b"["):
        raise Rejection(_NOT_DENSE)
    return b"".join(text.split()) if b"\n" in text or b"\r" in text else text


def _matrix(view: View, raws: Sequence[msgspec.Raw], name: str) -> Array:
    """Numbers are most of an upsert's work. Arrow parses them on every core, without the GIL."""
    texts = [_numbers(view, raw, name) for raw in raws]
    blocks = json.ReadOptions(block_size=_BLOCK_BYTES + max(map(len, texts)))
    lines = b"".join(piece for text in texts for piece in (b'{"v":', text, b"}\n"))
    try:
        lists = json.read_json(pa.py_buffer(lines), blocks, _LISTS)[0]
    except pa.ArrowInvalid:
        raise Rejection(_NOT_DENSE) from None
    for width in pc.list_value_length(lists).unique().to_pylist():
        view.check_width(width)
    matrix = as_float32(pc.list_flatten(lists).to_numpy()).reshape(len(raws), view.width)
    return normalised(matrix) if view.distance == "Cosine" else matrix


def upsert(view: View, asked: models.Upsert) -> None:
    name, points, batch = "", asked.points, asked.batch
    if points is not None and batch is None:
        ids, vectors = [point.id for point in points], [point.vector for point in points]
        payloads = [point.payload for point in points]
    elif batch is not None and points is None:
        named = batch.vectors if isinstance(batch.vectors, dict) else {"": batch.vectors}
        for name in named:
            view.check_vector_name(name)
        ids, vectors = batch.ids, named.get(name, [])
        payloads = [msgspec.Raw(b"{}")] * len(ids) if batch.payloads is None else batch.payloads
        if not len(ids) == len(vectors) == len(payloads):
            raise Rejection("A batch needs as many ids as vectors and as payloads.")
    else:
        raise Rejection("An upsert takes exactly one of points and batch.")
    # Of points with one id, the last counts.
    if rows := {view.ids.encode(each): row for row, each in enumerate(ids)}:
        matrix = _matrix(view, [vectors[row] for row in rows.values()], name)
        schema = view.index._read(lambda fixed: fixed._described.schema)
        texts = [_text(payloads[row]) for row in rows.values()]
        table = derived.table(texts, {*(schema.names if schema else ())}, limits.PAYLOAD_VALUES)
        view.index.upsert(matrix, pa.array(rows, view.ids.held), table)


def _selected(view: View, asked: models.Selection) -> Filter:
    if (asked.points is None) == (asked.filter is None):
        raise Rejection("Give exactly one of points and filter.")
    if asked.points is not None:
        return view.ids.among(asked.points)
    return view.where(asked.filter) or And(())


def delete(view: View, asked: models.Selection) -> None:
    view.index.delete(where=_selected(view, asked))


def edit(view: View, asked: models.Selection, change: Edit) -> None:
    changed = view.index._update(_selected(view, asked), change)
    if (missing := len({*map(view.ids.encode, asked.points or ())}) - changed) > 0:
        raise Rejection(f"Not found: {missing} of the points. The others have been changed.", 404)


def set_payload(view: View, asked: models.SetPayload, key: Path | None) -> None:
    """With no key, not even the empty one, the payload is replaced."""
    text = str(asked.payload, "utf-8")
    derived.table([text], (), limits.PAYLOAD_VALUES)  # A bad one should not get to the writer.
    edit(view, asked, Edit(replacement=text) if key is None else Edit(patch=text, key=key))
