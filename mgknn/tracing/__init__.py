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
    """Write a timeline of the searches that this process runs or computes within a ``with`` block.

    It shows what the caller and each worker were doing, and so where a search's time goes.

    Parameters
    ----------
    path : path
        The file to write, in Trace Event Format, which https://ui.perfetto.dev opens.

    Returns
    -------
    context manager
        The file is whole once its block has ended.

    Raises
    ------
    OSError
        If the file cannot be opened. After that, nothing that goes wrong with tracing disturbs the
        searches.
    RuntimeError
        If this process is already writing a trace.

    See Also
    --------
    Index.status : Where the rows are, and the latest retries.

    Examples
    --------
    >>> import mgknn, pathlib, tempfile
    >>> index = mgknn.Index.build([[0], [1]])
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     with mgknn.trace(path := pathlib.Path(folder, "run.json")):
    ...         found = index.search([[1]], k=1)
    ...     path.exists()
    True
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
