"""``mgknn.trace``."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager

from mgknn import timeline
from mgknn.cluster.client import link
from mgknn.tracing.collector import Collector
from mgknn.tracing.writer import Writer

_one_at_a_time = threading.Lock()


@contextmanager
def trace(path: str | os.PathLike[str]) -> Iterator[None]:
    """Write a timeline of the searches that this process runs or computes within the block.

    The file is in Trace Event Format, which https://ui.perfetto.dev opens. Once it is open,
    nothing that goes wrong with tracing disturbs the searches.

    Examples
    --------
    >>> import mgknn
    >>> index = mgknn.Index.build([[0], [1]])
    >>> with mgknn.trace("run.json"):  # doctest: +SKIP
    ...     index.search([[1]], k=1)
    """
    if not _one_at_a_time.acquire(blocking=False):
        raise RuntimeError("A trace is already being written in this process.")
    try:
        with closing(Writer(path)) as writer, closing(Collector(writer)) as collector:
            try:
                timeline.active = collector
                for each in link.of_clients():
                    collector.watch(each)
                yield
            finally:
                timeline.active = None
    finally:
        _one_at_a_time.release()
