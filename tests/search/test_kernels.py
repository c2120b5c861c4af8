"""The kernels compile for every supported architecture. This needs NVRTC but no GPU."""

import itertools
import os

import numpy as np
import pytest

from mgknn.search.gpu import schedule
from mgknn.search.gpu.shapes import shape_for
from mgknn.search.metrics import NAMES, Metric

ARCHITECTURES = ["sm_75", "sm_80", "sm_90a", "sm_120"]
TYPES = ["u1", "i1", "u2", "i2", "u4", "i4", "f2", "f4", "f8"]


@pytest.fixture
def compiler():
    if not os.environ.get("CI"):
        pytest.importorskip("cuda.bindings")
    from mgknn.search.gpu import compiler

    return compiler


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_portable_kernels_compile(compiler, arch):
    names = [name[:-3] for name in compiler._sources() if name.endswith(".cu")]
    names = [name for name in names if name not in ("scan_wgmma", "scan_mma")]
    for name in names:
        plain = b"Defines:" not in compiler._sources()[f"{name}.cu"]
        # Every metric that it serves and every row type, though not every pair of them.
        metrics = [m for m in NAMES if name.startswith("sweep") or Metric(m).has_frame]
        pairs = zip(itertools.cycle(metrics), itertools.cycle(TYPES))
        count = 1 if plain else max(len(metrics), len(TYPES))
        # Each architecture compiles every kernel, and its share of the pairs.
        first, step = (0, 1) if plain else (ARCHITECTURES.index(arch), len(ARCHITECTURES))
        for metric, dtype in itertools.islice(pairs, first, count, step):
            defines = compiler.row_defines(Metric(metric), np.dtype(dtype))
            defines |= {"WORK": "double" if dtype[1] > "2" else "float", "QUERY_BLOCK": 256}
            defines |= {"INTEGERS": int(dtype[1] == "1"), "PRUNED": int(metric == "euclidean")}
            assert compiler.compile_kernel(name, arch, defines).startswith(b"\x7fELF")


@pytest.mark.parametrize(
    ("arch", "width", "integers"),
    [
        *(("sm_90a", width, width in (9, 256)) for width in (9, 128, 256, 768, 5000)),
        *[("sm_80", 100, False), ("sm_80", 784, True), ("sm_120", 784, False)],
    ],
)
def test_the_tensor_core_kernels_compile(compiler, arch, width, integers):
    shape = shape_for(arch, width, integers)
    assert compiler.compile_kernel(shape.kernel, arch, shape.defines).startswith(b"\x7fELF")
    assert shape.shared_bytes <= (227 if arch == "sm_90a" else 99) * 1024


def test_a_kernel_is_compiled_once(compiler, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    path = compiler.cubin_path("merge", "sm_80", {})
    assert path != compiler.cubin_path("merge", "sm_75", {})
    monkeypatch.setattr(compiler, "compile_kernel", None)
    assert compiler.cubin_path("merge", "sm_80", {}) == path
    assert path.is_relative_to(tmp_path)


def test_a_cache_that_cannot_be_made_is_no_obstacle(compiler, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    assert compiler.cubin_path("merge", "sm_80", {}).read_bytes().startswith(b"\x7fELF")


def test_a_damaged_kernel_is_compiled_again(compiler, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    path = compiler.cubin_path("merge", "sm_80", {})
    whole = path.read_bytes()
    path.write_bytes(whole[:100])
    assert compiler.cubin_path("merge", "sm_80", {}).read_bytes() == whole


def test_a_cache_that_cannot_be_written_to_is_no_obstacle(compiler, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    path = compiler.cubin_path("merge", "sm_80", {})
    path.unlink()
    path.mkdir()
    assert compiler.cubin_path("merge", "sm_80", {}).read_bytes().startswith(b"\x7fELF")
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("n_rows", [1, 128, 129, 5000, 2**20 + 1])
@pytest.mark.parametrize(("k", "boost"), [(1, 1), (1000, 1), (10, 32)])
def test_the_stages_visit_every_tile_once(n_rows, k, boost):
    order = schedule.visiting_order(schedule.tile_count(n_rows))
    visited = np.concatenate([order[slice(*stage)] for stage in schedule.stages(n_rows, k, boost)])
    assert sorted(visited) == list(range(-(-n_rows // 128)))
