"""NCCL itself, through nccl4py. Nothing here waits for another rank."""

from __future__ import annotations

import importlib
import os
from typing import Any

import numpy as np

from mgknn import allocator
from mgknn.arrays import Array
from mgknn.cluster.protocol.transports.nccl_rule import Fabric
from mgknn.search import devices, driver
from mgknn.search.monitor import Monitor

INSTALL = driver.install_advice("nccl")
#: The first release with an all-to-all.
_LEAST_VERSION = 22800


class Unusable(Exception):
    """Why this process cannot be a rank. It owns only that sentence."""


class Environment:
    """Owns the variables that mgknn gives NCCL, and the memory of what they have bound it to.

    NCCL takes its interface, its use of InfiniBand and its host's identity from the environment
    alone, and reads each once in a process. So the first group decides, and the variables are there
    only until NCCL has read them: no child process inherits them.
    """

    def __init__(self) -> None:
        self.bound: Fabric | None = None
        self._unread: dict[str, str] = {}
        self._shown: list[str] = []

    def choose(self, fabric: Fabric) -> None:
        """The operator's own values stand."""
        if self.bound is not None:
            return
        loopback = fabric.loopback and "NCCL_SOCKET_IFNAME" not in os.environ
        self.bound = Fabric(loopback, fabric.shared_gpus)
        if loopback:
            self._unread.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
        if fabric.shared_gpus:
            # NCCL takes two ranks on one GPU only if they seem to be on different hosts.
            self._unread.update(NCCL_HOSTID=f"mgknn-{os.urandom(8).hex()}")

    def show(self) -> None:
        for name in self._unread.keys() - os.environ.keys():
            os.environ[name] = self._unread[name]
            self._shown.append(name)

    def hide(self, *, read: bool = False) -> None:
        while self._shown:
            os.environ.pop(self._shown.pop(), None)
        if read:
            self._unread.clear()


environment = Environment()


class Binding:
    """Owns at most one non-blocking communicator, and its stream. Buffers are flat bytes."""

    def __init__(self) -> None:
        try:
            self._core = importlib.import_module("nccl.core")
            # The core's own operations import PyTorch wherever it is installed.
            self._calls = importlib.import_module("nccl.bindings.nccl")
            version = self._calls.get_version()
        except Exception as error:
            raise Unusable(f"NCCL cannot be loaded ({error}). {INSTALL}") from None
        if version < _LEAST_VERSION:
            raise Unusable(f"NCCL is older than 2.28. {INSTALL}")
        self._communicator: Any = None

    def attach(self, choice: str) -> str:
        """Take the GPU that ``device=choice`` searches on, and return its identity."""
        if devices.select(choice).kind != "gpu":
            raise Unusable("the index is on the CPU, and NCCL needs a GPU.")
        self.xp = importlib.import_module("cupy")
        if not hasattr(self, "_stream"):
            self._stream = self.xp.cuda.Stream(non_blocking=True)
        return driver.gpu_identity()

    def configure(self, fabric: Fabric) -> None:
        environment.choose(fabric)

    def new_id(self) -> bytes:
        environment.show()
        try:
            return bytes(self._core.get_unique_id())
        finally:
            environment.hide()

    def join(self, group: bytes, rank: int, size: int) -> None:
        core = self._core
        self._settle_work()
        environment.show()  # NCCL reads it in a thread of its own, until `done` or `abort`.
        self._communicator = core.Communicator.init(
            size, rank, core.UniqueId.from_bytes(group), core.NCCLConfig(blocking=False)
        )

    def _settle_work(self) -> None:
        """Our stream does not wait for the one that fills the buffers."""
        self.xp.cuda.get_current_stream().synchronize()

    def _run(self, operation: Any, send: Array, receive: Array, count: int, *root: int) -> None:
        self._settle_work()
        kind, handle = self._calls.DataType.Uint8, self._calls.Comm(self._communicator.ptr)
        operation(
            send.data.ptr, receive.data.ptr, count, int(kind), *root, handle, self._stream.ptr
        )

    def broadcast(self, buffer: Array) -> None:
        self._run(self._calls.broadcast, buffer, buffer, len(buffer), 0)

    def all_to_all(self, send: Array, receive: Array, size: int) -> None:
        self._run(self._calls.allto_all, send, receive, len(send) // size)

    def done(self) -> bool:
        """Whether the last operation has ended well. Raises if it has failed."""
        state, results = self._communicator.get_async_error(), self._calls.Result
        if state not in (results.Success, results.InProgress):
            raise OSError(f"NCCL reports {results(state).name}.")
        if state == results.Success:
            environment.hide(read=True)
        return bool(state == results.Success and self._stream.done)

    def abort(self) -> None:
        communicator, self._communicator = self._communicator, None
        try:
            if communicator is not None:
                # The next communicator's threads may get other heaps, and reuse none of this.
                with allocator.giving_back():
                    communicator.abort()
        finally:
            environment.hide()

    def checksums(self, buffer: Array, parts: int, monitor: Monitor) -> list[int]:
        """One for each of the buffer's equal parts."""
        from mgknn.search.gpu.launch import kernel

        length, sums = len(buffer) // parts, self.xp.zeros(parts, np.uint64)
        blocks = min(256, -(-length // 4096))
        kernel("checksum", monitor=monitor)((blocks, parts), 256, buffer, np.int64(length), sums)
        return list(sums.get().tolist())
