"""The transports that a test cluster can run on. ``pytest --transport`` picks the default."""

import atexit
import fcntl
import functools
import importlib.util
import os
import shutil
import socket
import struct
import subprocess
import tempfile
from pathlib import Path

import psutil
from distributed import Security

from mgknn.search import devices

NAMES = ["tcp", "tls", "ucx", "nccl", "fake-nccl"]
#: It is in the environment so that scripts which tests start follow suit.
VARIABLE = "MGKNN_TEST_TRANSPORT"


def default():
    return os.environ.get(VARIABLE, "tcp")


def is_nccl(name=None):
    return (name or default()).endswith("nccl")


def settings(name):
    return {"mgknn.exchange": "nccl"} if is_nccl(name) else {}


def obstacle(name):
    """Why the transport cannot be tested here, if it cannot."""
    if name == "tls" and not shutil.which("openssl"):
        return "needs openssl"
    if name == "ucx" and not importlib.util.find_spec("distributed_ucxx"):
        return "needs distributed-ucxx"
    if name == "ucx" and not _loopback_only():
        return "UCX listens on every interface: run under `unshare --map-root-user --net`"
    if name == "nccl" and not importlib.util.find_spec("nccl"):
        return "needs nccl4py"
    return None


def _loopback_only():
    interfaces = psutil.net_if_stats()
    if any("up" in each.flags.split(",") for name, each in interfaces.items() if name != "lo"):
        return False
    if not interfaces["lo"].isup:
        set_flags, up_and_running = 0x8914, 0x49
        with socket.socket() as handle:
            fcntl.ioctl(handle, set_flags, struct.pack("16sH22x", b"lo", up_and_running))
    return True


def cluster_options(name):
    """For ``LocalCluster``."""
    if problem := obstacle(name):
        raise RuntimeError(problem)
    if name == "tls":
        return {"protocol": "tls", "security": _security()}
    if name == "ucx":
        context = {"create-cuda-context": bool(devices.gpu_count())}
        return {"protocol": "ucx", "config": {"distributed-ucxx": context}}
    return {"preload": ["tests.exchange.fake"]} if name == "fake-nccl" else {}


@functools.cache
def _security():
    folder = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, folder)
    key, certificate = str(folder / "key"), str(folder / "certificate")
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    command = [*request.split(), "-keyout", key, "-out", certificate]
    subprocess.run(command, check=True, capture_output=True)
    roles = ("client", "scheduler", "worker")
    files = {f"tls_{r}_key": key for r in roles} | {f"tls_{r}_cert": certificate for r in roles}
    return Security(require_encryption=True, tls_ca_file=certificate, **files)
