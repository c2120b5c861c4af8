"""Messages whose CuPy arrays stay device buffers on a UCX comm."""

from __future__ import annotations

import functools
import importlib.util
import io
import pickle
import sys
from typing import Any

import cloudpickle
import numpy as np
from distributed.protocol.cuda import cuda_deserialize, cuda_serialize

from mgknn import settings
from mgknn.arrays import on_gpu
from mgknn.cluster.protocol.transports import nccl_rule
from mgknn.errors import Refusal
from mgknn.search import driver


def is_ucx(address: str) -> bool:
    return address.startswith(("ucx://", "ucxx://"))


def connect_timeout(address: str, seconds: float) -> float:
    """UCX's handshake is slow on a busy machine, and a process's first also starts UCX and CUDA."""
    return max(seconds, 10) if is_ucx(address) else seconds


def check_allowed(address: str, requires_encryption: bool) -> None:
    """Dask itself lets UCX ignore the requirement."""
    if is_ucx(address) and requires_encryption and not settings.flag("allow-unencrypted"):
        raise Refusal(f"Cannot use {address}: {nccl_rule.unencrypted('UCX')}")


def check_installed() -> None:
    if importlib.util.find_spec("distributed_ucxx") is None:
        advice = driver.install_advice("ucx")
        raise ValueError(f"The protocol 'ucx' needs distributed-ucxx. {advice}")


def can_travel(address: str) -> bool:
    """Whether this process's comm at `address` sends and receives GPU memory."""
    return is_ucx(address) and _ucx_has_cuda()


@functools.cache
def _ucx_has_cuda() -> bool:
    ucxx = sys.modules.get("ucxx")
    return bool(ucxx and driver.gpu_count() and "cuda_copy" in ucxx.get_active_transports())


class Parcel:
    """Owns one message's value on its way. Dask sends it with its "cuda" serialiser, and the
    receiver gets the bare value."""

    def __init__(self, value: object) -> None:
        self.value = value


# Neither pickler may be part of a cycle, which would hold GPU memory until the next collection.


class _Packer(cloudpickle.Pickler):
    """Owns the host and device buffers that it takes out of one message."""

    def __init__(self, file: io.BytesIO) -> None:
        self.host: list[pickle.PickleBuffer] = []
        self.device: list[Any] = []
        super().__init__(file, protocol=5, buffer_callback=self.host.append)

    def persistent_id(self, array: Any) -> Any:
        if not on_gpu(array):
            return None
        self.device.append(array.ravel().view(np.uint8))
        return len(self.device) - 1, array.shape, array.dtype.str


class _Unpacker(pickle.Unpickler):
    """Owns the device buffers of one message, until its arrays have been rebuilt on them."""

    device: list[Any]

    def persistent_load(self, name: Any) -> Any:
        number, shape, dtype = name
        flat = importlib.import_module("cupy").asarray(self.device[number])
        return flat.view(dtype).reshape(shape)


def _pack(parcel: Parcel) -> tuple[dict[str, int], list[Any]]:
    packer = _Packer(file := io.BytesIO())
    packer.dump(parcel.value)
    host = [buffer.raw() for buffer in packer.host]
    return {"host": len(host)}, [file.getvalue(), *host, *packer.device]


def _unpack(header: dict[str, int], frames: list[Any]) -> Any:
    unpacker = _Unpacker(io.BytesIO(frames[0]), buffers=frames[1 : 1 + header["host"]])
    unpacker.device = frames[1 + header["host"] :]
    return unpacker.load()


cuda_serialize.register(Parcel, _pack)
cuda_deserialize.register(Parcel, _unpack)
