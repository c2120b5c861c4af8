"""An analyst's process: ``python -m tests.service.visitor PORT QUERIES RESULT [--fenced]``."""

import ctypes
import fcntl
import queue
import socket
import struct
import sys
import threading
from contextlib import suppress

import numpy as np
from distributed import Client

import mgknn
from mgknn.cluster.protocol.transports import tls

NO_PRIVILEGE = 77
_CLONE_NEWNET, _SIOCSIFFLAGS, _IFF_UP = 0x40000000, 0x8914, 1


def _background(function, *arguments):
    threading.Thread(target=function, args=arguments, daemon=True).start()


def _pump(source, sink):
    with suppress(OSError):
        while data := source.recv(2**16):
            sink.sendall(data)
        sink.shutdown(socket.SHUT_WR)


def fence(port):
    """Move to an empty network namespace with one tunnel, to the scheduler's port.

    A namespace belongs to a thread and its offspring, so the tunnel's far end stays outside.
    """
    listeners = queue.SimpleQueue()

    def tunnel():
        listener = listeners.get()
        while True:
            near, far = listener.accept()[0], socket.create_connection(("127.0.0.1", port))
            _background(_pump, near, far)
            _background(_pump, far, near)

    _background(tunnel)
    if ctypes.CDLL(None).unshare(_CLONE_NEWNET):
        sys.exit(NO_PRIVILEGE)
    with socket.socket() as control:
        fcntl.ioctl(control, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    listeners.put(socket.create_server(("127.0.0.1", port)))


def main(port, queries, result, fenced=None):
    if fenced:
        fence(int(port))
    with Client(f"tls://127.0.0.1:{port}"), mgknn.attach("the products") as index:
        np.savez(result, *index.search(np.load(queries)))
        assert tls.make_safe.cache_info().currsize, "a client guards its connections too"
        for worker in index.status()["workers"]:
            with socket.socket() as probe:
                refused = probe.connect_ex(("127.0.0.1", int(worker.rpartition(":")[2])))
            assert bool(refused) == bool(fenced)


if __name__ == "__main__":
    main(*sys.argv[1:])
