"""Moving between NumPy and CuPy without importing CuPy where it is not in use."""

from __future__ import annotations

import sys
from typing import Any, TypeAlias

import numpy as np

#: A NumPy or a CuPy array.
Array: TypeAlias = Any


def on_gpu(array: object) -> bool:
    return type(array).__module__.partition(".")[0] == "cupy"


def namespace(array: Array) -> Any:
    """The module, ``numpy`` or ``cupy``, whose functions work on `array`."""
    return sys.modules["cupy"] if on_gpu(array) else np


def to_host(array: Array) -> Array:
    return array.get() if on_gpu(array) else array


def like(array: Array, model: Array) -> Array:
    """`array`, moved to where `model` is."""
    return namespace(model).asarray(array) if on_gpu(model) else to_host(array)
