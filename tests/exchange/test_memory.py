"""What a rank keeps of a generation that has ended. The allocator is real, the communicator not."""

import multiprocessing
import os
import platform
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from types import SimpleNamespace
from unittest.mock import patch

import psutil
import pytest

from mgknn.cluster.protocol.transports.nccl_binding import Binding
from mgknn.cluster.worker.host_memory import keep_freed_memory

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
MIB = 30
NANNYS = {"MALLOC_TRIM_THRESHOLD_": "65536"}
OPERATORS = {"MALLOC_TRIM_THRESHOLD_": str(2**30), "MALLOC_MMAP_THRESHOLD_": str(2**25)}


def as_a_worker(variables, function, *arguments):
    """In a new process: its heaps have no holes yet, and the allocator's settings end with it."""
    tuning = "MALLOC_", "GLIBC_TUNABLES", "LD_PRELOAD"
    others = {name: value for name, value in os.environ.items() if not name.startswith(tuning)}
    with (
        patch.dict(os.environ, others | variables, clear=True),
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), keep_freed_memory) as pool,
    ):
        return pool.submit(function, *arguments).result()


def buffers_of_an_ended_thread(count):
    with ThreadPoolExecutor(1) as pool:
        size = MIB * 2**20 // count
        return pool.submit(lambda: [bytearray(b"x") * size for _ in range(count)]).result()


def mib_returned_by(call):
    before = psutil.Process().memory_info().rss
    call()
    return (before - psutil.Process().memory_info().rss) / 2**20


def binding_that_aborts_by(call):
    binding = object.__new__(Binding)  # Making one would load NCCL.
    binding._communicator = SimpleNamespace(abort=call)
    return binding


def returned_by_an_abort(count, staying):
    buffers = buffers_of_an_ended_thread(count)
    kept = buffers[staying]
    returned = mib_returned_by(binding_that_aborts_by(buffers.clear).abort)
    assert all(set(each) == set(b"x") for each in kept)
    return returned


def returned_after_an_abort_that_raises():
    with pytest.raises(ZeroDivisionError):
        binding_that_aborts_by(lambda: 1 / 0).abort()
    return mib_returned_by(buffers_of_an_ended_thread(1).clear)


@pytest.mark.parametrize(
    ("count", "staying"),
    [(1, slice(0)), (480, slice(15, None, 16))],
    ids=["at the end of a heap", "between buffers that stay"],
)
def test_what_an_abort_frees_goes_back_to_the_system(count, staying):
    assert as_a_worker(NANNYS, returned_by_an_abort, count, staying) > MIB * 3 / 4


def test_what_is_freed_later_is_kept_again():
    assert as_a_worker(NANNYS, returned_after_an_abort_that_raises) < MIB / 4


def test_an_operators_threshold_stands():
    assert as_a_worker(OPERATORS, returned_by_an_abort, 1, slice(0)) < MIB / 4
