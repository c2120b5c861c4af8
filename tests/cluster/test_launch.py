"""``local_cluster``, the demo, and what importing does."""

import os
import subprocess
import sys

import numpy as np
import psutil
import pytest

import mgknn
from mgknn.cluster.client import launch
from mgknn.search import devices, driver
from tests.faults.injection import alive, pids


def _visible():
    return os.environ["CUDA_VISIBLE_DEVICES"]


def test_cpu_workers_on_loopback_that_go_with_their_client():
    def listening(pid):
        return {c.laddr for c in psutil.Process(pid).net_connections() if c.status == "LISTEN"}

    of_other_tests = listening(os.getpid())
    with mgknn.local_cluster(2, device="cpu") as client:
        workers = list(pids(client).values())
        for pid in [*workers, os.getpid()]:
            assert {address.ip for address in listening(pid) - of_other_tests} == {"127.0.0.1"}
        status = mgknn.Index.build(np.eye(9), client=client).status()
        assert [worker["device"] for worker in status["workers"].values()] == ["CPU", "CPU"]
        with pytest.raises(ValueError, match=r"Worker tcp.*no GPU is visible"):
            mgknn.Index.build(np.eye(9), client=client, device="gpu")
    assert not any(map(alive, workers))


@pytest.mark.parametrize(("n_workers", "expected"), [(None, ["3", "5"]), (3, ["3", "3", "5"])])
def test_gpus_are_handed_out_in_turn(monkeypatch, n_workers, expected):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    monkeypatch.setattr(driver, "gpu_count", lambda: 2)
    monkeypatch.setattr(devices, "select_for_workers", lambda _: devices.Device("gpu"))
    monkeypatch.setattr(launch, "_has_dask_cuda", lambda: False)
    with mgknn.local_cluster(n_workers) as client:
        assert sorted(client.run(_visible).values()) == expected


def test_another_process_finds_out_why_a_gpu_is_unusable(monkeypatch, tmp_path):
    (tmp_path / "cupy.py").write_text("print('noise'); raise ImportError('too old a driver')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(driver, "gpu_count", lambda: 1)
    monkeypatch.setattr(devices, "gpu_problem", None)
    with pytest.raises(ValueError, match=r"cannot be used \(ImportError: too old a driver\)"):
        mgknn.local_cluster(device="gpu")


@pytest.mark.gpu
def test_one_worker_a_gpu():
    with mgknn.local_cluster() as client:
        firsts = [visible.split(",")[0] for visible in client.run(_visible).values()]
        assert len(set(firsts)) == len(firsts) == driver.gpu_count()
        assert min(client.nthreads().values()) > 1 or 2 * len(firsts) > launch.CPU_COUNT
        status = mgknn.Index.build(np.eye(99), client=client).status()
        assert "CPU" not in [worker["device"] for worker in status["workers"].values()]


@pytest.mark.parametrize("options", [{"n_workers": 0}, {"device": "tpu"}, {"protocol": "udp"}])
def test_bad_arguments(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must be"):
        mgknn.local_cluster(**options)


def test_the_demo(device):
    command = [sys.executable, "-m", "mgknn", "demo", "--device", device]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "384 of 397" in done.stdout
    assert "crashed during search" in done.stdout
    assert "OK: the same answer, bit for bit" in done.stdout
    assert ("CPU" in done.stdout) == (device == "cpu")
    assert "Traceback" not in done.stderr


def test_importing_does_not_touch_cuda():
    check = (
        "import sys, pathlib; maps = pathlib.Path('/proc/self/maps');"
        "print({'cupy', 'cuda.bindings'} & sys.modules.keys());"
        "print(maps.exists() and 'libcuda' in maps.read_text())"
    )

    def touched(statement):
        return subprocess.check_output([sys.executable, "-c", f"{statement}; {check}"], text=True)

    assert touched("import mgknn").split() == ["set()", "False"]
    # Dask itself imports RMM wherever that is installed.
    assert touched("from mgknn import *") == touched("import distributed")
