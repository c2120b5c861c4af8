import asyncio
import socket
from contextlib import suppress

import pytest
from distributed import Security
from distributed.comm import CommClosedError, connect, listen
from distributed.comm.tcp import TLSConnector
from tornado.iostream import IOStream

from mgknn.cluster.protocol import transports


def test_a_broken_connection_does_not_break_another():
    """Unguarded, it does with OpenSSL 3.6, though not with 3.0."""

    async def run():
        security, accepted = Security.temporary(), asyncio.Queue()
        server, caller = security.get_listen_args("worker"), security.get_connection_args("worker")
        async with listen("tls://127.0.0.1", accepted.put, **server) as listener:
            broken, peer = await connect(listener.contact_address, **caller), await accepted.get()
            healthy, other = await connect(listener.contact_address, **caller), await accepted.get()
            # The first write is answered by a reset, and the second finds a broken pipe.
            peer.stream.socket.shutdown(socket.SHUT_RDWR)
            peer.abort()
            with suppress(CommClosedError):
                await broken.write("lost")
                await broken.write("lost")
            reading = asyncio.ensure_future(healthy.read())
            with pytest.raises(CommClosedError):
                await broken.read()
            await asyncio.sleep(0)
            await other.write("kept")
            assert await reading == "kept"
            for comm in broken, healthy, other:
                comm.abort()

    transports.make_safe()
    asyncio.run(run())


def test_a_peer_that_dies_before_the_handshake_is_a_closed_connection(monkeypatch):
    """Dask tries again only after an OSError, and anything else ends a client's reconnecting."""
    connected = IOStream._handle_connect

    def and_reset(stream):
        connected(stream)
        listener.close()

    transports.make_safe()
    monkeypatch.setattr(IOStream, "_handle_connect", and_reset)
    caller = Security.temporary().get_connection_args("client")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        attempt = TLSConnector().connect(f"127.0.0.1:{listener.getsockname()[1]}", **caller)
        with pytest.raises(CommClosedError, match="ConnectionResetError"):
            asyncio.run(attempt)
