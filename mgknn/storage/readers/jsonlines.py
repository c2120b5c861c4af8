"""JSON Lines: an object on each line, or a bare list of numbers."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.json

from mgknn.storage.readers import columns
from mgknn.storage.readers.text import Parser, TextFile, parsed, sample

_WHOLE_DOCUMENT = re.compile(rb"\s*(\[\s*\{|[\[{]\s*$)")


@dataclass(frozen=True)
class _Json(Parser):
    #: Whether the lines are lists, for which Arrow needs an object around each.
    bare: bool
    #: The keys, if each holds one value of the vector. Another would be one value more.
    keys: frozenset[str] = frozenset()

    def parse(self, texts: Sequence[bytes], schema: Any) -> Any:
        data = b"".join(b'{"":%b}\n' % text for text in texts) if self.bare else b"".join(texts)
        strict = self.keys and self.keys <= set(schema.names)
        others = "infer" if schema is None else "error" if strict else "ignore"
        try:
            return pyarrow.json.read_json(
                pa.BufferReader(data),
                pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1),
                pyarrow.json.ParseOptions(schema, unexpected_field_behavior=others),
            )
        except pa.ArrowInvalid as error:
            if re.search(r"Column\(|unexpected field|convert", str(error)):
                raise
            raise ValueError(
                "it is not a whole JSON record like the first. JSON has no NaN, comments or "
                f"trailing commas. ({error})"
            ) from None


def _widest(kind: Any) -> Any:
    """A whole number says nothing of the next, and text that looks like a date is text."""
    if columns.is_list(kind):
        return pa.list_(_widest(kind.value_type))
    if pa.types.is_timestamp(kind):
        return pa.string()
    return pa.float64() if pa.types.is_integer(kind) else kind


class JsonLines(TextFile):
    def __init__(self, url: str) -> None:
        self.url = url
        self._begin(records := sample(url, parser := _Json(bare=False)))
        if not records:
            return
        if _WHOLE_DOCUMENT.match(records[0].text):
            raise ValueError(
                f"Line {records[0].line} of {url} begins one JSON document, but each line must be "
                "a record. Write it as JSON Lines, as pandas does with to_json(lines=True)."
            )
        parser = _Json(bare=records[0].text.lstrip().startswith(b"["))
        fields: dict[str, Any] = {}
        # One by one, since a key that is not wanted may change its type.
        for record in records:
            for field in parsed(url, [record], partial(parser.parse, schema=None)).schema:
                known = fields.get(field.name)
                if known is None or known.type in (pa.null(), pa.list_(pa.null())):
                    holds = f"{field.type} in line {record.line}"
                    fields[field.name] = columns.noted(field.name, field.type, holds)
        self._as_written, self.is_named = pa.schema(fields.values()), not parser.bare
        self.schema = pa.schema(field.with_type(_widest(field.type)) for field in fields.values())
        scalars = not any(columns.is_list(field.type) for field in self.schema)
        self.parser = replace(parser, keys=frozenset(fields if scalars else ()))

    def choose(self, id_column: str | None) -> tuple[str, ...]:
        return columns.choose(self._as_written, id_column, self.url)

    def id_field(self, name: str) -> Any:
        """Arrow would read a large integer as a float."""
        field = self.schema.field(name)
        return field.with_type(pa.decimal128(38, 0)) if pa.types.is_floating(field.type) else field
