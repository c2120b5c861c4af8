"""Qdrant's ids, which are unsigned integers and UUIDs, as an index holds them."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from mgknn import arrow
from mgknn.filters.tree import And, Filter, OneOf, Or, Range
from mgknn.http.limits import Rejection
from mgknn.http.models import Id

_PARTS = [f"([0-9a-f]{{{n}}})" for n in (8, 4, 4, 4, 12)]
_DASHED = "-".join(_PARTS)
_UUID = re.compile("|".join([_DASHED, "".join(_PARTS), rf"\{{{_DASHED}\}}", f"urn:uuid:{_DASHED}"]))


def canonical(given: Id) -> Id:
    if isinstance(given, int) and 0 <= given < 2**64:
        return given
    if isinstance(given, str) and (found := _UUID.fullmatch(given.lower())):
        return "-".join(filter(None, found.groups()))
    raise Rejection(f"A point's id must be an unsigned integer or a UUID, not {given!r:.100}.")


class Ids:
    """Those of a collection: texts that sort as Qdrant scrolls, the integers first."""

    held = pa.string()

    def encode(self, given: Id) -> Any:
        """None if the index cannot have it."""
        return f"{known:020}" if isinstance(known := canonical(given), int) else f"u{known}"

    def decode(self, stored: Any) -> Id:
        return str(stored[1:]) if stored[0] == "u" else int(stored)

    def split(self, column: Any) -> tuple[Any, Any]:
        """Into integers and UUIDs, each null where the other is not."""
        is_uuid, null = pc.starts_with(column, "u"), pa.scalar(None, column.type)
        integers = pc.if_else(is_uuid, null, column).cast(pa.uint64())
        return integers, pc.utf8_slice_codeunits(pc.if_else(is_uuid, column, null), 1)

    def among(self, ids: Iterable[Id]) -> Filter:
        return OneOf(arrow.ID, pa.array([*map(self.encode, ids)], self.held))

    def starting_at(self, given: Id) -> Filter:
        if (stored := self.encode(given)) is None:
            before_all = isinstance(given, int) and not pa.types.is_integer(self.held)
            return And(()) if before_all else Or(())
        return Range(arrow.ID, ((">=", pa.scalar(stored, self.held)),))


class PlainIds(Ids):
    """Those of a published index: integers, positions, or UUIDs with dashes and in lower case."""

    def __init__(self, schema: Any) -> None:
        named = schema is not None and arrow.ID in schema.names
        self.held = schema.field(arrow.ID).type if named else pa.int64()

    def encode(self, given: Id) -> Any:
        if isinstance(known := canonical(given), str):
            return None if pa.types.is_integer(self.held) else known
        fits = self.held == pa.uint64() or (self.held == pa.int64() and known < 2**63)
        return known if fits else None

    def decode(self, stored: Any) -> Id:
        if stored < 0 if isinstance(stored, int) else not re.fullmatch(_DASHED, stored):
            raise Rejection(
                "This index has ids that are neither unsigned integers nor UUIDs in lower case "
                "with dashes, and so cannot be searched over HTTP."
            )
        return canonical(stored)

    def split(self, column: Any) -> tuple[Any, Any]:
        if pa.types.is_integer(column.type):
            return column.cast(pa.uint64()), pa.nulls(len(column), pa.string())
        return pa.nulls(len(column), pa.uint64()), column
