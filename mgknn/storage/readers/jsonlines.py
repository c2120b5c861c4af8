"""JSON Lines: an object on each line, or a bare list of numbers."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.json

from mgknn.inputs.cells import as_cells
from mgknn.storage.readers import columns
from mgknn.storage.readers.text import Parser, TextFile, parsed, sample

_WHOLE_DOCUMENT = re.compile(rb"\s*(\[\s*\{|[\[{]\s*$)")
_NO_RECORD = (
    "it is not a whole JSON record like the first. JSON has no NaN, comments or trailing commas."
)


@dataclass(frozen=True)
class _Json(Parser):
    #: Whether the lines are lists, for which Arrow needs an object around each.
    bare: bool
    #: The keys, if each holds one value of the vector. Another would be one value more.
    keys: frozenset[str] = frozenset()

    def parse(self, texts: Sequence[bytes], schema: Any) -> Any:
        """A column of the null type gets the type that its values have."""
        if not (open_ended := [field.name for field in schema or () if field.type == pa.null()]):
            return self._by_arrow(texts, schema)
        # Arrow infers the types of all the keys or of none, and one that is not wanted may vary.
        records = [self._record(text, schema) for text in texts]
        found = {n: as_cells([each.get(n) for each in records], f"key {n!r}") for n in open_ended}
        if not (rest := pa.schema(field for field in schema if field.name not in found)):
            return pa.table(found)
        table = replace(self, keys=frozenset())._by_arrow(texts, rest)
        return pa.table(dict(zip(table.column_names, table.columns, strict=True)) | found)

    def _record(self, text: bytes, schema: Any) -> dict[str, Any]:
        try:
            record = json.loads(text)
        except (ValueError, RecursionError):
            record = None
        if not isinstance(record, dict):
            raise ValueError(_NO_RECORD)
        if self._is_strict(schema) and (odd := record.keys() - {*schema.names}):
            raise ValueError(f"it has the unexpected field {min(odd)!r}.")
        return record

    def _is_strict(self, schema: Any) -> bool:
        return bool(self.keys) and self.keys <= set(schema.names)

    def _by_arrow(self, texts: Sequence[bytes], schema: Any) -> Any:
        data = b"".join(b'{"":%b}\n' % text for text in texts) if self.bare else b"".join(texts)
        others = "infer" if schema is None else "error" if self._is_strict(schema) else "ignore"
        try:
            return pyarrow.json.read_json(
                pa.BufferReader(data),
                pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1),
                pyarrow.json.ParseOptions(schema, unexpected_field_behavior=others),
            )
        except pa.ArrowInvalid as error:
            if re.search(r"Column\(|unexpected field|convert", str(error)):
                raise
            raise ValueError(f"{_NO_RECORD} ({error})") from None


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

    def choose(self, others: Collection[str | None]) -> tuple[str, ...]:
        return columns.choose(self._as_written, others, self.url)

    def may_have(self, name: str) -> bool:
        """A key may first appear long after the sample."""
        return self.is_named

    def attribute_field(self, name: str) -> Any:
        return pa.field(name, pa.null()) if self.is_named else super().attribute_field(name)

    def id_field(self, name: str) -> Any:
        """Arrow would read a large integer as a float."""
        field = self.schema.field(name)
        return field.with_type(pa.decimal128(38, 0)) if pa.types.is_floating(field.type) else field
