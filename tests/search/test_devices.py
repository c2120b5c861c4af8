"""A driver that fails, a GPU that is required, and what is free beside a memory pool."""

import shutil
import subprocess
import sys
from types import SimpleNamespace

import dask.config
import numpy as np
import pytest
from click.testing import CliRunner

import mgknn
from mgknn.cli import main
from mgknn.search import driver, pools

SOURCE = """
int cuInit(unsigned flags) { return STATUS; }
int cuDeviceGetCount(int *count) { *count = 0; return 0; }
int cuGetErrorName(int status, const char **name) { *name = "CUDA_ERROR_OF_THE_TEST"; return 0; }
"""


@pytest.fixture
def library(tmp_path, monkeypatch):
    """Where the driver is looked for."""
    monkeypatch.setattr(driver, "_LIBRARY", str(path := tmp_path / "libcuda.so.1"))
    driver._start.cache_clear()
    yield path
    driver._start.cache_clear()


def build(library, status):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    command = ["cc", "-shared", "-fPIC", f"-DSTATUS={status}", "-xc", "-", "-o", library]
    subprocess.run(command, input=SOURCE, text=True, check=True)


def doctor():
    done = CliRunner().invoke(main, ["doctor"])
    return done.exit_code, next(line for line in done.output.splitlines() if " GPU  " in line)


@pytest.mark.parametrize(
    ("status", "cause"), [(802, r"802 \(CUDA_ERROR_OF_THE_TEST\)"), (None, "cannot be loaded")]
)
def test_a_driver_that_fails_is_not_taken_for_no_gpu(library, status, cause):
    build(library, status) if status else library.write_text("damaged")
    with pytest.warns(RuntimeWarning, match=f"Searching on the CPU: .*{cause}"):
        assert mgknn.Index.build([[0]]).search([[3]], 1)[0] == [[3]]
    with pytest.raises(ValueError, match=f"device='gpu', but .*{cause}"):
        mgknn.Index.build([[0]], device="gpu")
    code, line = doctor()
    assert (code, "FAIL" in line, driver.failure() in line) == (1, True, True)


@pytest.mark.parametrize("status", [None, 100], ids=["no driver", "no device"])
def test_no_gpu_is_no_failure_unless_one_is_required(library, status):
    if status:
        build(library, status)
    mgknn.Index.build([[0]])
    assert doctor()[0] == 0
    with dask.config.set({"mgknn.require-gpu": "true"}):
        for call in lambda: mgknn.Index.build([[0]]), mgknn.local_cluster:
            with pytest.raises(ValueError, match="require-gpu is on, but no GPU is visible"):
                call()
        mgknn.Index.build([[0]], device="cpu")
        code, line = doctor()
    assert (code, "FAIL" in line, "require-gpu" in line) == (1, True, True)


def _require(wanted):
    dask.config.set({"mgknn.require-gpu": wanted})


def test_workers_that_require_a_gpu_refuse_to_load_without_one(shared_cluster, tmp_path):
    if driver.gpu_count():
        pytest.skip("needs workers without a GPU")
    mgknn.Index.build(np.eye(3)).save(tmp_path / "index")
    (client := shared_cluster(1)).run(_require, True)
    try:
        with pytest.raises(ValueError, match=r"Worker .*require-gpu is on"):
            mgknn.load(tmp_path / "index", client=client)
    finally:
        client.run(_require, False)


class Pool:
    def __init__(self, idle, used=0, limit=0):
        self.free_bytes, self.used_bytes, self.get_limit = (
            (lambda: idle),
            (lambda: used),
            (lambda: limit),
        )

    def malloc(self, size):
        raise NotImplementedError


def cupy_with(default, allocator):
    kinds = {"MemoryPool": Pool, "MemoryAsyncPool": Pool}
    cuda = SimpleNamespace(get_allocator=lambda: allocator, **kinds)
    return SimpleNamespace(cuda=cuda, get_default_memory_pool=lambda: default)


def test_room_in_cupys_pools():
    plain, limited = Pool(30), Pool(5, used=20, limit=60)
    assert pools.room(cupy_with(plain, plain.malloc), 100) == 130
    assert pools.room(cupy_with(limited, limited.malloc), 100) == 40
    assert pools.room(cupy_with(limited, plain.malloc), 100) == 135


def test_room_in_rmms_pools(monkeypatch):
    def over(upstream, **answers):
        calls = {name: (lambda value=value: value) for name, value in answers.items()}
        return SimpleNamespace(get_upstream=lambda: upstream, **calls)

    def counter(upstream):
        counts = SimpleNamespace(current_bytes=0)
        return SimpleNamespace(get_upstream=lambda: upstream, allocation_counts=counts)

    chain = [pool := over(object(), pool_size=900)]
    mr = SimpleNamespace(
        get_current_device_resource=lambda: chain[-1],
        set_current_device_resource=chain.append,
        StatisticsResourceAdaptor=counter,
    )
    monkeypatch.setitem(sys.modules, "rmm", SimpleNamespace(mr=mr))
    monkeypatch.setitem(sys.modules, "rmm.allocators.cupy", SimpleNamespace(rmm_cupy_allocator=id))
    cupy, default = cupy_with(Pool(0), id), Pool(0)
    assert (pools.room(cupy_with(default, default.malloc), 100), len(chain)) == (100, 1)
    assert pools.room(cupy, 100) == 1000
    chain[-1].allocation_counts.current_bytes = 600
    assert (pools.room(cupy, 100), len(chain)) == (400, 2)
    chain.append(over(pool, get_allocated_bytes=700))
    assert pools.room(cupy, 100) == 300
    chain.append(over(object(), get_allocated_bytes=30, get_allocation_limit=50))
    assert pools.room(cupy, 100) == 20


@pytest.mark.gpu
def test_cupys_limit_bounds_what_is_free():
    import cupy as cp

    mgknn.Index.build([[0]], device="gpu").close()
    (pool := cp.get_default_memory_pool()).set_limit(pool.used_bytes() + 2**26)
    try:
        assert driver.gpu_memory()[0] == pytest.approx(2**26, rel=0.1)
    finally:
        pool.set_limit(0)


@pytest.mark.gpu
def test_an_rmm_pool_is_counted_and_can_run_out():
    rmm = pytest.importorskip("rmm")
    import cupy as cp
    from rmm.allocators.cupy import rmm_cupy_allocator

    mgknn.Index.build([[0]], device="gpu").close()
    usual, size = rmm.mr.get_current_device_resource(), 2**28

    def idle():
        return driver.gpu_memory()[0] - cp.cuda.runtime.memGetInfo()[0]

    rmm.mr.set_current_device_resource(rmm.mr.PoolMemoryResource(usual, size, size))
    try:
        with cp.cuda.using_allocator(rmm_cupy_allocator):
            assert idle() == pytest.approx(size, rel=0.2)
            held = cp.empty(size // 2, "u1")
            assert idle() == pytest.approx(size - held.nbytes, rel=0.2)
            with pytest.raises(MemoryError):
                cp.empty(size, "u1")
    finally:
        rmm.mr.set_current_device_resource(usual)
