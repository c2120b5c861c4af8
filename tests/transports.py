"""The transports that a test cluster can run on. ``pytest --transport`` picks the default."""

import atexit
import fcntl
import functools
import importlib.util
import os
import socket
import struct

import psutil
from distributed import Security
from distributed.utils import LoopRunner

from mgknn.cluster.protocol.transports import tls
from mgknn.search import driver

NAMES = ["tcp", "tls", "ucx", "nccl", "fake-nccl"]
#: It is in the environment so that scripts which tests start follow suit.
VARIABLE = "MGKNN_TEST_TRANSPORT"


def default():
    return os.environ.get(VARIABLE, "tcp")


def is_nccl(name=None):
    return (name or default()).endswith("nccl")


def settings(name):
    preloads = ucx_preloads() if name == "ucx" else ["tests.exchange.fake"] * (name == "fake-nccl")
    exchange = "nccl" if is_nccl(name) else "auto"
    return {"mgknn.exchange": exchange, "distributed.worker.preload": preloads}


def obstacle(name):
    """Why the transport cannot be tested here, if it cannot."""
    if name == "ucx" and not importlib.util.find_spec("distributed_ucxx"):
        return "needs distributed-ucxx"
    if name == "ucx" and not _loopback_only():
        return "UCX listens on every interface: run under `unshare --map-root-user --net`"
    if name == "nccl" and not importlib.util.find_spec("nccl"):
        return "needs nccl4py"
    return None


def _loopback_only():
    interfaces = psutil.net_if_stats()
    return not any("up" in it.flags.split(",") for name, it in interfaces.items() if name != "lo")


def raise_loopback():
    """A fresh network namespace has it down."""
    interfaces = psutil.net_if_stats()
    if "lo" in interfaces and not interfaces["lo"].isup:
        set_flags, up_and_running = 0x8914, 0x49
        with socket.socket() as handle:
            fcntl.ioctl(handle, set_flags, struct.pack("16sH22x", b"lo", up_and_running))


def cluster_options(name):
    """For ``LocalCluster``."""
    if problem := obstacle(name):
        raise RuntimeError(problem)
    if name == "tls":
        tls.make_safe()  # Or the cluster may lose a worker as it starts, before mgknn is on it.
        return {"protocol": "tls", "security": Security.temporary()}
    if name == "ucx":
        context = {"create-cuda-context": bool(driver.gpu_count())}
        return {
            "protocol": "ucx",
            "config": {"distributed-ucxx": context},
            "loop": loop(name),
        }
    return {}


def loop(name=None):
    """Under UCX every event loop polls, so all clusters and clients share one."""
    return _shared_loop() if (name or default()) == "ucx" else None


@functools.cache
def _shared_loop():
    runner = LoopRunner()
    runner.start()
    atexit.register(runner.stop)
    return runner.loop


def ucx_preloads():
    """They apply to this process too."""
    return [importlib.import_module("tests.exchange.throttle").__name__]
