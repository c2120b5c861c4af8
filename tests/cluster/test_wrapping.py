"""How a call's arguments and outcome are put into a message."""

import numpy as np
import pytest
from distributed.protocol import dumps, loads

from mgknn.cluster.protocol import dask_internals


def sent(value):
    frames = dumps(dask_internals.wrap(value))
    message = loads(frames)
    assert dask_internals.is_wrapped(message)
    return frames, dask_internals.unwrap(message)


@pytest.mark.parametrize("large", [False, True])
def test_only_small_arrays_are_copied(large):
    array = np.arange(100_000 if large else 100)
    frames, (_, received) = sent(("name", array))
    np.testing.assert_array_equal(received, array)
    assert (len(frames) > 1, np.shares_memory(received, array)) == (large, large)


def test_what_plain_pickle_refuses_still_arrives():
    assert sent(lambda: 7)[1]() == 7


@pytest.mark.parametrize("reply", [None, {"status": "uncaught-error"}])
def test_dasks_own_replies_are_told_apart(reply):
    assert not dask_internals.is_wrapped(reply)
