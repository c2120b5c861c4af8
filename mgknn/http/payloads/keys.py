"""Keys such as ``a.b[].c``, and the parts of a payload that they select or change."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable, Sequence
from types import EllipsisType
from typing import Any, TypeAlias

from mgknn.http import limits
from mgknn.http.limits import Rejection

#: An object's key, an array's index, or ``...`` for all its elements.
Step: TypeAlias = str | int | EllipsisType
Path: TypeAlias = tuple[Step, ...]
#: The next steps of several paths. None stands for all that lies below.
Branches: TypeAlias = dict[Step, "Branches | None"]

_NAME, _BRACKETS = r'\.(?:([\w-]+)|"([^"]*)")', r"\[([0-9]{0,19})\]"
_STEP = re.compile(f"{_NAME}|{_BRACKETS}")


def parse(key: str) -> Path:
    text, at, path = f".{key}", 0, list[Step]()
    while at < len(text):
        if not (found := _STEP.match(text, at)):
            raise Rejection(
                f"{key[:100]!r} is not a payload key such as a.b or a[].b. Put double quotes "
                "around a name that has other characters than letters, digits, _ and -."
            )
        plain, quoted, index = found.groups()
        path.append(plain or quoted if index is None else int(index) if index else ...)
        limits.check(len(path), limits.DEPTH, "steps in a key")
        at = found.end()
    return tuple(path)


class _Number(str):
    """Kept as it was written, since no type holds every number of JSON."""


load = json.JSONDecoder(parse_float=_Number, parse_int=_Number).decode
_dump_plain = json.JSONEncoder(ensure_ascii=False).encode


def dump(value: Any) -> str:
    """Of what `load` gave."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{_dump_plain(k)}:{dump(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(dump, value)) + "]"
    return value if isinstance(value, _Number) else _dump_plain(value)


def selector(keys: Iterable[str], keep: bool) -> Callable[[str], str]:
    """What leaves of a payload only those keys, or all but those."""
    root: Branches = {}
    for *parents, last in map(parse, keys):
        node: Branches | None = root
        for step in parents:
            node = None if node is None else node.setdefault(step, {})
        if node is not None:
            node[last] = None
    return lambda text: dump(_select(load(text), root, keep))


def _select(value: Any, branches: Branches, keep: bool) -> Any:
    def stays(step: Step) -> bool:
        return keep or branches[step] is not None if step in branches else not keep

    def part(step: Step, item: Any) -> Any:
        below = branches.get(step)
        return item if below is None else _select(item, below, keep)

    if isinstance(value, dict):
        return {name: part(name, item) for name, item in value.items() if stays(name)}
    if isinstance(value, list):
        return [part(..., item) for item in value] if stays(...) else []
    return value


def _indexes(step: Step, items: list[Any]) -> range:
    return range(len(items))[step : step + 1] if isinstance(step, int) else range(len(items))


def merge(value: Any, path: Sequence[Step], patch: Callable[[], dict[str, Any]]) -> Any:
    """With the patch merged into each object at `path`. Whatever is in the way is replaced."""
    if not path:
        merged = value if isinstance(value, dict) else {}
        for name, item in patch().items():
            if item is None:
                merged.pop(name, None)
            else:
                merged[name] = item
        return merged
    step, *rest = path
    if isinstance(step, str):
        parent = value if isinstance(value, dict) else {}
        parent[step] = merge(parent.get(step), rest, patch)
        return parent
    items = value if isinstance(value, list) else []
    for at in _indexes(step, items):
        items[at] = merge(items[at], rest, patch)
    return items


def remove(value: Any, path: Sequence[Step]) -> None:
    step, *rest = path
    if isinstance(step, str):
        if isinstance(value, dict) and step in value:
            remove(value[step], rest) if rest else value.pop(step)
    elif isinstance(value, list):
        for at in _indexes(step, value) if rest else ():
            remove(value[at], rest)
        # One element is never removed by its index: a retry would take the next.
        if not rest and step is ...:
            value.clear()
