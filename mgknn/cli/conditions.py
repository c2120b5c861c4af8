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

_QUOTED = r""""(?:[^"\\\x00-\x1f]|\\["\\/bfnrt]|\\u[0-9a-f]{4})*"|'[^']*'"""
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
    if not text.startswith("[") and (match := _CONDITION.fullmatch(text)):
        return [_condition(match, schema)]
    problem = ""
    try:
        if text.startswith("[") and (found := json.loads(text)):
            return found
    except (ValueError, RecursionError) as error:
        problem = f" ({error})"
    raise ValueError(
        f"--where {text!r} is no condition{problem}. Write one such as 'price < 20' or 'brand in "
        """[acme, "a b"]', and repeat --where for more; or JSON such as '[["price", "<", 20]]'."""
    )


def _condition(match: re.Match[str], schema: Any) -> tuple[str, str, Any]:
    column, operator = _unquoted(match["column"]), " ".join(match["operator"].lower().split())
    is_text, one = _holds_text(schema, column), match["one"]
    if not one:
        return column, operator, [_value(v, is_text) for v in re.findall(_ITEM, match["many"])]
    if is_text and operator[0] in "<>" and one[0] in "+-.0123456789":
        raise ValueError(
            f"The column {column!r} holds text, in which 100 comes before 20. To compare as text, "
            f'write "{one}" in quotes. Otherwise build it from numbers, or from ISO 8601 dates.'
        )
    return column, operator, _value(one, is_text)


def _holds_text(schema: Any, column: str) -> bool:
    if schema is None or column not in schema.names:
        return False
    kind = schema.field(column).type
    return bool(getattr(kind, "value_type", kind) == pa.large_string())


def _unquoted(item: str) -> str:
    return str(json.loads(item)) if item[0] == '"' else item[1:-1] if item[0] == "'" else item


def _value(item: str, is_text: bool) -> Any:
    """What has no quotes is read as the column needs it, so that a postcode stays text."""
    if item == "null" or (item == "None" and not is_text):
        return None
    if not is_text:
        for convert in int, float, lambda word: _WORDS[word.lower()]:
            with suppress(ValueError, KeyError):
                return convert(item)
    return _unquoted(item)
