"""Import UCX while another thread guards the process, as a client's does whenever it connects.

python -m tests.exchange.importing
"""

import importlib
import threading
from concurrent.futures import ThreadPoolExecutor

from mgknn.cluster.protocol.transports import ucx


def guard(imported):
    while not imported.wait(0.001):
        ucx.make_safe()
    ucx.make_safe()


def main():
    imported = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        guarding = pool.submit(guard, imported)
        try:
            importlib.import_module("ucxx")
            importlib.import_module("distributed_ucxx")
        finally:
            imported.set()
        guarding.result()
    listener = importlib.import_module("ucxx._lib_async.listener")
    assert listener.exchange_peer_info.func is ucx._shake


if __name__ == "__main__":
    main()
