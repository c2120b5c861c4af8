"""What a rank keeps of a generation that has ended."""

import platform
from types import SimpleNamespace

import psutil
import pytest

from mgknn.cluster.protocol.transports.nccl_binding import Binding


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_the_memory_that_nccl_frees_goes_back_to_the_system():
    # The buffers that stay are spread among the 128 MiB, so freeing alone gives back none of it.
    buffers = [bytearray(b"x") * 2**16 for _ in range(2048)]
    staying = buffers[15::16]
    binding = object.__new__(Binding)  # Making one would load NCCL.
    binding._communicator = SimpleNamespace(abort=buffers.clear)
    before = psutil.Process().memory_info().rss
    binding.abort()
    assert before - psutil.Process().memory_info().rss > 64 * 2**20
    assert all(each == b"x" * 2**16 for each in staying)
