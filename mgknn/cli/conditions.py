"""``--where``: JSON, or one condition such as ``price < 20``. It is data, and is never run."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import pyarrow as pa

from mgknn.filters import where
from mgknn.filters.tree import And, Filter
from mgknn.inputs.dataset import Description

_QUOTED = r""""(?:[^"\\]|\\.)*"|'[^']*'"""
#: With no spaces or operators, so that two conditions never pass for one value.
_ITEM = rf"""{_QUOTED}|[^\s,\[\]()"'<>=!&|]+"""
_CONDITION = re.compile(
    rf"""(?P<column>{_QUOTED}|[^"'<>=!]+?)\s*(?P<operator>[<>=!]=|[<>=]|(?<=\s)(?:not\s+)?in\b)\s*
    (?:(?P<one>{_ITEM})|[\[(](?P<many>\s*(?:(?:{_ITEM})\s*(?:,\s*|(?=[\])])))*)[\])])""",
    re.VERBOSE | re.IGNORECASE,
)
_WORDS = {"true": True, "false": False}


def parse(texts: Sequence[str], described: Description) -> Filter | None:
    """All of them must hold."""
    schema, n_positions = described.schema, described.n_positions or described.n_rows
    parts: list[Any] = [where.parse(_read(t.strip(), schema), schema, n_positions) for t in texts]
    return And(tuple(parts)) if len(parts) > 1 else next(iter(parts), None)


def _read(text: str, schema: Any) -> Any:
    problem = ""
    try:
        if text.startswith("["):
            if found := json.loads(text):
                return found
        elif match := _CONDITION.fullmatch(text):
            column, operator = _unquoted(match["column"]), " ".join(match["operator"].split())
            items = re.findall(_ITEM, match["one"] or match["many"])
            values = [_value(item, _holds_text(schema, column)) for item in items]
            return [(column, operator.lower(), values[0] if match["one"] else values)]
    except (ValueError, RecursionError) as error:
        problem = f" ({error})"
    raise ValueError(
        f"--where {text!r} is no condition{problem}. Write one such as 'price < 20' or 'brand in "
        """[acme, "a b"]', and repeat --where for more; or JSON such as '[["price", "<", 20]]'."""
    )


def _holds_text(schema: Any, column: str) -> bool:
    if schema is None or column not in schema.names:
        return False
    kind = schema.field(column).type
    return bool(getattr(kind, "value_type", kind) == pa.large_string())


def _unquoted(item: str) -> str:
    return str(json.loads(item)) if item[0] == '"' else item[1:-1] if item[0] == "'" else item


def _value(item: str, is_text: bool) -> Any:
    """What has no quotes is read as the column needs it, so that a postcode stays text."""
    if item in ("null", "None"):
        return None
    if not is_text:
        for convert in int, float, lambda word: _WORDS[word.lower()]:
            with suppress(ValueError, KeyError):
                return convert(item)
    return _unquoted(item)
