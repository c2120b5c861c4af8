"""Give up on many UCX handshakes half way. UCXX alone then writes into memory that it has freed.

python -m tests.exchange.handshakes
"""

import asyncio

import ucxx

from mgknn.cluster.protocol.transports import ucx


async def main():
    ucx.make_safe()
    listener = ucxx.create_listener(lambda endpoint: None)
    errors, canaries = [], []
    for turns in [*range(1, 25)] * 4:
        task = asyncio.ensure_future(ucxx.create_endpoint("127.0.0.1", listener.port))
        for _ in range(turns):
            await asyncio.sleep(0)
        task.cancel()
        errors += [type(each) for each in await asyncio.gather(task, return_exceptions=True)]
        del task
        await asyncio.sleep(0)
        # These take the place of a 16-byte buffer that has just been freed.
        canaries += [bytearray(16) for _ in range(100)]
        await asyncio.sleep(0.005)
    assert asyncio.CancelledError in errors
    assert not any(map(any, canaries)), "freed memory was written to"


if __name__ == "__main__":
    asyncio.run(main())
