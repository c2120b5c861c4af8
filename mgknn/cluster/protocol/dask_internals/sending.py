"""Large messages over plain TCP leave through threads of their own.

Dask has its event loop copy every byte into the kernel, which is too slow to feed several GPUs.
"""

from __future__ import annotations

import asyncio
import socket
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

import numpy as np
from distributed.comm.tcp import TCP, _add_frames_header
from distributed.comm.utils import to_frames

from mgknn.arrays import Array

#: Fewer bytes than this are copied sooner than a thread starts.
_LEAST_BYTES = 2**19


async def send(comm: Any, message: dict[str, Any]) -> None:
    """As ``comm.write``, for a `connection`, which is cut if this fails or is cancelled."""
    if not isinstance(comm, TCP):
        await comm.write(message, on_error="raise")
        return
    frames = await _frames(comm, message)
    if (stream := comm.stream) is None or stream.closed():
        raise ConnectionResetError
    # Under TLS only the loop may touch the socket. An ending interpreter may start no thread.
    able = type(comm) is TCP and not stream.writing() and threading.main_thread().is_alive()
    if able and sum(map(len, frames)) >= _LEAST_BYTES:
        await _in_a_thread(stream.socket, frames)
        return
    for frame in frames:
        stream.write(frame.data)


async def _frames(comm: TCP, message: dict[str, Any]) -> list[Array]:
    """As arrays, which hide Dask's views of views from the garbage collector. Before Python 3.12.7
    it can crash on one that an exception's traceback has drawn into a cycle."""
    context = {"sender": comm.local_info, "recipient": comm.remote_info, **comm.handshake_options}
    options = {"on_error": "raise", "context": context, "frame_split_size": comm.max_shard_size}
    frames, _, _ = _add_frames_header(await to_frames(message, comm.allow_offload, **options))
    return [np.frombuffer(frame, np.uint8) for frame in frames]


async def _in_a_thread(line: socket.socket, frames: Sequence[Array]) -> None:
    """Not a pool's, which a frozen peer could fill. The loop may close `line` at any time."""
    with line.dup() as ours:
        sent: Future[None] = Future()
        arguments = line.dup(), frames, sent
        threading.Thread(None, _send_all, "mgknn-send", arguments, daemon=True).start()
        try:
            await asyncio.wrap_future(sent)
        except BaseException:
            with suppress(OSError):
                ours.shutdown(socket.SHUT_RDWR)  # That wakes the thread.
            raise


def _send_all(line: socket.socket, frames: Sequence[Array], sent: Future[None]) -> None:
    with line:
        if not sent.set_running_or_notify_cancel():
            return
        try:
            # With no timeout at all, the loop's socket would become a blocking one too.
            line.settimeout(7 * 24 * 3600)
            for frame in frames:
                line.sendall(frame)
        except Exception as error:
            sent.set_exception(error)
        else:
            sent.set_result(None)
