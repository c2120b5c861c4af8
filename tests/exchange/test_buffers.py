"""Device buffers in messages, with a NumPy subclass in CuPy's place."""

import gc
import sys
import weakref
from types import SimpleNamespace

import numpy as np
from distributed.protocol import dumps, loads, to_serialize

from mgknn.cluster.protocol.transports.device_buffers import Parcel


class OnDevice(np.ndarray):
    __module__ = "cupy"


def test_device_arrays_are_frames_of_their_own_and_are_freed_at_once(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(asarray=lambda frame: frame))
    keys = OnDevice((3, 2), np.float64)
    keys[:] = np.arange(6).reshape(3, 2)
    memory, message = weakref.ref(keys), {"keys": keys, "host": np.arange(4)}
    gc.disable()
    try:
        frames = dumps(to_serialize(Parcel(message)), serializers=["cuda"])
        assert [frame.nbytes for frame in frames if isinstance(frame, OnDevice)] == [48]
        found = loads(frames, deserializers=["cuda"])
        assert np.shares_memory(found["keys"], keys)
        np.testing.assert_equal(found, message)
        del keys, message, frames, found
        assert memory() is None
    finally:
        gc.enable()
