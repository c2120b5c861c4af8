"""Large messages over plain TCP leave through threads of their own.

Dask has its event loop copy every byte into the kernel, which is too slow to feed several GPUs.
"""

from __future__ import annotations

import asyncio
import socket
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from typing import Any

import numpy as np
from distributed.comm.tcp import TCP, _add_frames_header
from distributed.comm.utils import to_frames

from mgknn.arrays import Array

#: Fewer bytes than this are copied sooner than a thread starts.
_LEAST_BYTES = 2**19
#: Seconds. With no timeout at all, the loop's own socket would become a blocking one too.
_NEVER = 10**6


async def send(comm: Any, message: dict[str, Any]) -> None:
    """As ``comm.write``, for a `connection`, which is cut if this fails or is cancelled.

    Under TLS only the loop may touch the socket, but the `_frames` are still safer than Dask's.
    """
    if not isinstance(comm, TCP):
        await comm.write(message, on_error="raise")
        return
    frames = await _frames(comm, message)
    if (stream := comm.stream) is None or stream.closed():
        raise ConnectionResetError
    large = sum(map(len, frames)) >= _LEAST_BYTES and type(comm) is TCP and not stream.writing()
    if not (large and await _sent_by_a_thread(stream.socket, frames)):
        for frame in frames:
            stream.write(frame.data)


async def _frames(comm: TCP, message: dict[str, Any]) -> list[Array]:
    """As arrays, which hide Dask's views of views from the garbage collector. Before Python 3.12.7
    it can crash on one that an exception's traceback has drawn into a cycle."""
    context = {"sender": comm.local_info, "recipient": comm.remote_info, **comm.handshake_options}
    options = {"on_error": "raise", "context": context, "frame_split_size": comm.max_shard_size}
    frames, _, _ = _add_frames_header(await to_frames(message, comm.allow_offload, **options))
    return [np.frombuffer(frame, np.uint8) for frame in frames]


async def _sent_by_a_thread(original: socket.socket, frames: Sequence[Array]) -> bool:
    """False if no thread or descriptor is to be had. A frozen peer could fill a pool's threads."""
    sent: Future[None] = Future()
    with ExitStack() as stack:
        try:
            # The loop may close the original at any time.
            duplicate = stack.enter_context(original.dup())
            with ExitStack() as unless_started:
                arguments = unless_started.enter_context(original.dup()), frames, sent
                threading.Thread(None, _send_all, "mgknn-send", arguments, daemon=True).start()
                unless_started.pop_all()
        except (OSError, RuntimeError):
            return False
        try:
            await asyncio.wrap_future(sent)
        except BaseException:
            with suppress(OSError):
                duplicate.shutdown(socket.SHUT_RDWR)  # That wakes the thread.
            raise
    return True


def _send_all(duplicate: socket.socket, frames: Sequence[Array], sent: Future[None]) -> None:
    with duplicate:
        if not sent.set_running_or_notify_cancel():
            return
        try:
            duplicate.settimeout(_NEVER)
            for frame in frames:
                duplicate.sendall(frame)
        except Exception as error:
            sent.set_exception(error)
        else:
            sent.set_result(None)
