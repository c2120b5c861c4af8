"""UCXX's event loop polls without a pause, so a test cluster would want a core for each process.
Importing this, as a Dask preload does, makes it rest whenever nothing has arrived, and for
longer as that goes on."""

import time

from ucxx._lib_async.continuous_ucx_progress import BlockingMode


def _progress_or_rest(self):
    now = time.monotonic()
    if self.worker.progress_once() or not hasattr(self, "last_arrival"):
        self.last_arrival = now
    else:
        time.sleep(min(0.0003 + (now - self.last_arrival) / 10, 0.006))
        # Most messages arrive during the rest.
        if self.worker.progress_once():
            self.last_arrival = time.monotonic()
    self.worker.progress()


BlockingMode._fd_reader_callback = _progress_or_rest
