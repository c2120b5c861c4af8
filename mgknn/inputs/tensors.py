"""Other libraries' arrays, taken through DLPack or the CUDA array interface with no copy."""

from __future__ import annotations

import importlib
from typing import Any

import numpy as np

from mgknn.arrays import Array, on_gpu
from mgknn.inputs.sparse import gpu_model

# DLPack's device types: CUDA memory, and CUDA managed memory.
_GPU_MEMORY = (2, 13)


def _has(data: object, method: str) -> bool:
    """On the type, since a frame offers its columns as attributes."""
    return hasattr(type(data), method)


def is_cudf(data: object) -> bool:
    return _has(data, "to_cupy")


def is_tensor(data: object) -> bool:
    return _has(data, "__dlpack_device__") or hasattr(data, "__cuda_array_interface__")


def in_gpu_memory(data: Any) -> bool:
    if isinstance(data, np.ndarray) or type(data).__module__.startswith("pyarrow"):
        return False
    if on_gpu(data) or is_cudf(data) or gpu_model(data) is not None:
        return True
    if _has(data, "__dlpack_device__"):
        return data.__dlpack_device__()[0] in _GPU_MEMORY
    return hasattr(data, "__cuda_array_interface__")


def from_tensor(data: Any) -> Array:
    """A CuPy array that is safe to use on the current stream, or a NumPy array."""
    if on_gpu(data):
        return data
    if _has(data, "detach"):
        # PyTorch exports no tensor that tracks gradients. NumPy has no bfloat16; float32 holds it.
        data = data.detach()
        data = data.float() if "bfloat16" in str(data.dtype) else data
    if not in_gpu_memory(data):
        return np.asarray(data) if _has(data, "__array__") else np.from_dlpack(data)
    try:
        cupy = importlib.import_module("cupy")
    except ImportError:
        raise ValueError(
            "The data is in GPU memory, but CuPy is not installed. Install mgknn with its cuda12 "
            "or cuda13 extra, or pass data that is on the host."
        ) from None
    # DLPack first: PyTorch's CUDA array interface does not name the stream to wait for.
    return cupy.from_dlpack(data) if _has(data, "__dlpack_device__") else cupy.asarray(data)
