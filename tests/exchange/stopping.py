"""Stop many UCX listeners while they are dialled. UCXX alone then segfaults.

python -m tests.exchange.stopping
"""

import asyncio

from distributed.comm import connect, listen

from mgknn.cluster.protocol.transports import ucx


async def serve(comm):
    await comm.close()


async def stopped_while_dialled(turns):
    listener = await listen("ucx://127.0.0.1", serve)
    ucx.make_safe()
    address = listener.address
    dialling = asyncio.ensure_future(connect(address, timeout=1))
    for _ in range(turns):
        await asyncio.sleep(0)
    listener.stop()
    listener.stop()
    assert listener.ucxx_server is not None, "it was freed at once"
    (outcome,) = await asyncio.gather(dialling, return_exceptions=True)
    if not isinstance(outcome, OSError):
        outcome.abort()
    (late,) = await asyncio.gather(connect(address, timeout=1), return_exceptions=True)
    assert isinstance(late, OSError), "a stopped listener served a caller"
    return listener


async def main():
    stopped = [await stopped_while_dialled(turns) for turns in range(30)]
    async with asyncio.timeout(60):
        while any(listener.ucxx_server for listener in stopped):
            await asyncio.sleep(0.05)
    # A numbered port is free again at once. This one is below those that are handed out.
    for _ in range(2):
        listener = await listen("ucx://127.0.0.1:8786", serve)
        listener.stop()
    ucx.QUIET = 1000
    return await stopped_while_dialled(0)


if __name__ == "__main__":
    assert asyncio.run(main()).ucxx_server is None, "a listener outlived its event loop"
