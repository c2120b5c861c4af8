"""The wrapper around UCXX's handshake, with a stand-in for UCXX."""

import asyncio
from contextlib import suppress
from unittest.mock import Mock

import pytest

from mgknn.cluster.protocol.transports import ucx


@pytest.mark.parametrize("outcome", [Mock(), Mock(side_effect=OSError)], ids=["done", "failed"])
def test_a_cancellation_that_the_handshake_loses_still_counts(outcome):
    async def losing(**_):
        with suppress(asyncio.CancelledError):
            asyncio.current_task().cancel()
            await asyncio.sleep(60)
        return outcome()

    endpoint = Mock()
    with pytest.raises(asyncio.CancelledError):
        asyncio.run(ucx._shake(losing, endpoint, listener=False))
    endpoint.close_blocking.assert_called_once()
