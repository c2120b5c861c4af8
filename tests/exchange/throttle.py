"""UCXX's event loop polls without a pause, so a test cluster would want a core for each process.
Importing this, as a Dask preload does, makes it rest for a moment whenever nothing has arrived."""

import time

from ucxx._lib_async.continuous_ucx_progress import BlockingMode


def _progress_or_rest(self):
    if not self.worker.progress_once():
        time.sleep(0.0003)
    self.worker.progress()


BlockingMode._fd_reader_callback = _progress_or_rest
