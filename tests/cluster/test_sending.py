"""Large messages leave through threads, which end whatever the other side does."""

import asyncio
import gc
import os
import socket
import threading
from unittest.mock import patch

import numpy as np
import pytest
from distributed.comm.tcp import TCP
from tornado.iostream import IOStream

from mgknn.cluster.protocol import dask_internals
from tests.support import wait_until

#: Far more than the kernel's buffers hold.
LARGE = np.arange(2**23)


def senders():
    return [thread for thread in threading.enumerate() if thread.name == "mgknn-send"]


def between_two_comms(test):
    async def run():
        with socket.create_server(("127.0.0.1", 0)) as server:
            ends = socket.create_connection(server.getsockname()), server.accept()[0]
        streams = [IOStream(end, max_buffer_size=2**30) for end in ends]
        comms = [TCP(stream, "tcp://127.0.0.1:1", "tcp://127.0.0.1:2") for stream in streams]
        try:
            await asyncio.wait_for(test(*comms), 60)
        finally:
            for comm in comms:
                comm.abort()

    def wrapped():
        asyncio.run(run())
        wait_until(lambda: not senders())
        gc.collect()  # A failed send leaves a cycle, on which an older Python could crash.

    return wrapped


def sending(comm, array):
    return asyncio.ensure_future(dask_internals.send(comm, {"it": dask_internals.wrap(array)}))


async def stuck(near, far):
    """A send to a peer that reads nothing."""
    far.stream.set_close_callback(None)
    far.stream.io_loop.remove_handler(far.stream.socket)
    task = sending(near, LARGE)
    while not senders():
        await asyncio.sleep(0.005)
    return task


@between_two_comms
async def test_dask_reads_messages_of_every_size_in_order(near, far):
    for array in LARGE[:9], LARGE, LARGE[: 2**14], LARGE[::2].reshape(-1, 4).T, LARGE[:0]:
        _, message = await asyncio.gather(sending(near, array), far.read())
        np.testing.assert_array_equal(dask_internals.unwrap(message["it"]), array, strict=True)
        assert not os.get_blocking(near.stream.socket.fileno())


@between_two_comms
async def test_giving_up_on_a_frozen_peer_ends_the_thread(near, far):
    task = await stuck(near, far)
    await asyncio.sleep(0.05)
    assert task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    while senders():
        await asyncio.sleep(0.005)


@between_two_comms
async def test_a_peer_that_dies_is_an_error_of_the_connection(near, far):
    task = await stuck(near, far)
    far.abort()
    for attempt in lambda: task, lambda: sending(near, LARGE):
        with pytest.raises(ConnectionError):
            await attempt()


@between_two_comms
async def test_the_loop_sends_if_no_thread_or_descriptor_is_to_be_had(near, far):
    for shortage in [
        patch.object(socket.socket, "dup", side_effect=OSError("Too many open files")),
        patch.object(threading.Thread, "start", side_effect=RuntimeError("can't start new thread")),
    ]:
        with shortage:
            await sending(near, LARGE[: 2**17])
        message = await far.read()
        np.testing.assert_array_equal(dask_internals.unwrap(message["it"]), LARGE[: 2**17])
