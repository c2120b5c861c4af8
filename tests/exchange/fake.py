"""NCCL's stand-in for CPU workers, which swap their buffers through files. As a Dask preload it
replaces the binding. It misbehaves on cue, and notes every use that real NCCL would not forgive."""

import os
import threading
import time
import uuid
import zlib
from pathlib import Path

import numpy as np

from mgknn.cluster.protocol.transports import nccl_binding

#: For "join", "broadcast", "all_to_all" or "abort": what its next call does instead of working.
cues = {}
offences = []


def dask_setup(worker):
    FakeBinding.root = Path(worker.local_directory)
    nccl_binding.Binding = FakeBinding


class FakeBinding:
    xp = np
    root = None

    def __init__(self):
        self._thread, self._folder, self._pending = threading.get_ident(), None, None

    def _require(self, holds, offence):
        if not holds:
            offences.append(offence)
            raise AssertionError(offence)

    def _enter(self):
        self._require(threading.get_ident() == self._thread, "a second thread")

    def attach(self, choice):
        return f"gpu-{os.getpid()}"

    def configure(self, fabric):
        self._enter()

    def new_id(self):
        folder = self.root / uuid.uuid4().hex
        folder.mkdir()
        return bytes(folder)

    def join(self, group, rank, size):
        self._require(self._folder is None, "two communicators")
        self._folder, self._rank, self._size, self._count = Path(group.decode()), rank, size, 0
        nothing = np.zeros(0, np.uint8)
        self._start("join", nothing, nothing, lambda sent: nothing)

    def broadcast(self, buffer):
        self._start("broadcast", buffer, buffer, lambda sent: sent[0])

    def all_to_all(self, send, receive, size):
        def pick(sent):
            return np.concatenate([np.split(each, size)[self._rank] for each in sent])

        self._start("all_to_all", send, receive, pick)

    def _start(self, name, send, receive, pick):
        self._enter()
        self._require(self._folder is not None, "use after abort")
        self._require(self._pending is None, "two operations at once")
        self._count += 1
        cue = cues.pop(name, None)
        self._pending = receive, pick, cue
        if cue != "stall":
            draft = self._folder / f"draft-{self._rank}"
            draft.write_bytes(name.ljust(16).encode() + send.tobytes())
            draft.rename(self._folder / f"{self._count}-{self._rank}")

    def done(self):
        self._enter()
        receive, pick, cue = self._pending
        # As with NCCL, a buffer means nothing until the operation has succeeded.
        receive[:] = 0x3F
        if cue == "fail":
            raise OSError("NCCL reports RemoteError.")
        paths = [self._folder / f"{self._count}-{rank}" for rank in range(self._size)]
        if not all(path.exists() for path in paths):
            return False
        sent = [path.read_bytes() for path in paths]
        self._require(len({(each[:16], len(each)) for each in sent}) == 1, "mismatched operations")
        if cue != "garbage":
            receive[:] = pick([np.frombuffer(each[16:], np.uint8) for each in sent])
        self._pending = None
        return True

    def abort(self):
        self._enter()
        while self._folder is not None and cues.get("abort") == "stall":
            time.sleep(3600)
        self._folder = self._pending = None

    def checksums(self, buffer, parts, monitor):
        return [zlib.crc32(part) for part in np.split(buffer, parts)]
