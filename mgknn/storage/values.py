"""Labels and parameters as JSON, with no pickle. What JSON lacks becomes ``{tag: content}``."""

from __future__ import annotations

import base64
import datetime as dt
import importlib
import math
from collections.abc import Callable
from decimal import Decimal
from typing import Any
from uuid import UUID

import numpy as np

from mgknn.arrays import Array, to_host


def encode(value: Any) -> Any:
    """Exact types only: a subclass would come back as something else."""
    value = to_host(value)
    kind = type(value)
    if value is None or kind in (bool, int, str) or (kind is float and math.isfinite(value)):
        return value
    if kind is list:
        return [encode(item) for item in value]
    if isinstance(value, np.generic):
        return {"scalar": _encode_array(np.asarray(value))}
    if (kind.__module__.partition(".")[0], kind.__name__) == ("pandas", "Timestamp"):
        return {"timestamp": value.isoformat()}
    if kind not in _ENCODERS:
        raise TypeError(f"{value!r} is of type {kind.__name__}, which only a pickle could hold")
    tag, content = _ENCODERS[kind]
    return {tag: content(value)}


def decode(value: Any) -> Any:
    if isinstance(value, list):
        return [decode(item) for item in value]
    if not isinstance(value, dict):
        return value
    ((tag, content),) = value.items()
    return _DECODERS[tag](content)


def _encode_array(array: Array) -> dict[str, Any]:
    dtype = array.dtype.newbyteorder("<") if array.dtype.kind != "T" else array.dtype
    if dtype.kind not in "biufSUTOMm" or (dtype.kind == "f" and dtype.itemsize > 8):
        raise TypeError(f"the format has no place for arrays of dtype {dtype}")
    items = (array.astype(np.int64) if dtype.kind in "Mm" else array).ravel().tolist()
    name = "T" if dtype.kind == "T" else dtype.str
    return {"dtype": name, "shape": list(array.shape), "items": encode(items)}


def _decode_array(content: dict[str, Any]) -> Array:
    dtype, items = np.dtype(content["dtype"]), decode(content["items"])
    # np.array would take tuples for rows.
    flat = np.fromiter(items, object, len(items))
    flat = flat.astype(np.int64) if dtype.kind in "Mm" else flat
    return flat.astype(dtype).reshape(content["shape"])


_ENCODERS: dict[type, tuple[str, Callable[[Any], Any]]] = {
    float: ("float", repr),
    bytes: ("bytes", lambda value: base64.b64encode(value).decode()),
    tuple: ("tuple", lambda value: encode(list(value))),
    dict: ("dict", lambda value: encode([list(pair) for pair in value.items()])),
    np.ndarray: ("array", _encode_array),
    dt.date: ("date", dt.date.isoformat),
    dt.time: ("time", dt.time.isoformat),
    dt.datetime: ("datetime", dt.datetime.isoformat),
    dt.timedelta: ("timedelta", lambda value: value // dt.timedelta(microseconds=1)),
    Decimal: ("decimal", str),
    UUID: ("uuid", str),
}
_DECODERS: dict[str, Callable[[Any], Any]] = {
    "float": float,
    "bytes": base64.b64decode,
    "tuple": lambda content: tuple(decode(content)),
    "dict": lambda content: dict(decode(content)),
    "array": _decode_array,
    "scalar": lambda content: _decode_array(content)[()],
    "date": dt.date.fromisoformat,
    "time": dt.time.fromisoformat,
    "datetime": dt.datetime.fromisoformat,
    "timedelta": lambda content: dt.timedelta(microseconds=content),
    "timestamp": lambda content: importlib.import_module("pandas").Timestamp(content),
    "decimal": Decimal,
    "uuid": UUID,
}
