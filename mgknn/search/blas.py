"""Holding BLAS to one thread, while its others are better used or left asleep."""

from __future__ import annotations

import functools
import math
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from threadpoolctl import ThreadpoolController

#: BLAS's threads are the whole process's, so one caller borrows them at a time.
_borrowing = threading.Lock()


@functools.cache
def _libraries() -> Any:
    return ThreadpoolController().select(user_api="blas")


def _threads() -> int:
    return min((library["num_threads"] for library in _libraries().info()), default=1)


def limit_to_one() -> Any:
    """It takes effect at once. As a context manager, the result lifts it again."""
    return _libraries().limit(limits=1)


@contextmanager
def borrowed(most: float = math.inf) -> Iterator[int]:
    """How many threads to run in place of BLAS's. It keeps them if it has more than `most`."""
    with ExitStack() as stack:
        if _borrowing.acquire(blocking=False):
            stack.callback(_borrowing.release)
            if 1 < (threads := _threads()) <= most:
                stack.enter_context(limit_to_one())
                # That does nothing while another thread has a limit in force.
                if _threads() == 1:
                    yield threads
                    return
    yield 1
