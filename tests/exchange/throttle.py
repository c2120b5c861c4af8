"""Each request of UCXX's polls without a pause, so a test cluster would want a core for each
process. Importing this, as a Dask preload does, makes it sleep until it is complete."""

import asyncio
import sys
import weakref

from ucxx._lib import libucxx
from ucxx._lib_async.continuous_ucx_progress import BlockingMode

#: Seconds. Another thread's event loop may take the event that would have woken this one.
LONGEST_REST = 0.1
#: For each event loop, its requests by the futures that wait for them.
_waiting = weakref.WeakKeyDictionary()
_init = BlockingMode.__init__


class _Asyncio:
    """As UCXX's requests see it, which call ``sleep(0)`` until they are complete."""

    def __getattr__(self, name):
        return getattr(asyncio, name)

    def sleep(self, seconds):
        # They are compiled, so the frame is that of the endpoint's method which awaits them.
        names, loop = sys._getframe(1).f_locals, asyncio.get_running_loop()
        request = names.get("req") or names.get("request")
        if request is None or loop not in _waiting:
            return asyncio.sleep(seconds or 0.002)
        _waiting[loop][future := loop.create_future()] = request
        future.add_done_callback(_waiting[loop].pop)
        return future


def _init_to_rest(self, worker, event_loop, *rest, **options):
    _init(self, worker, event_loop, *rest, **options)
    waiting, select = _waiting.setdefault(event_loop, {}), event_loop._selector.select

    def progress_and_select(timeout):
        worker.progress()
        for future, request in list(waiting.items()):
            if request.completed and not future.done():
                future.set_result(None)
        if timeout == 0 or event_loop._ready or not worker.arm():
            return select(0)
        return select(min(timeout or LONGEST_REST, LONGEST_REST))

    event_loop._selector.select = progress_and_select


libucxx.asyncio = _Asyncio()
BlockingMode.__init__ = _init_to_rest
