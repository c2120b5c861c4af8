"""The kernels compile for every supported architecture. This needs NVRTC but no GPU."""

import itertools
import os
from dataclasses import replace

import numpy as np
import pytest

from mgknn.search.gpu import schedule
from mgknn.search.gpu.shapes import shape_for
from mgknn.search.metrics import NAMES, Metric

ARCHITECTURES = ["sm_75", "sm_80", "sm_90a", "sm_120"]
SCREENED = sorted({plain.name for name in NAMES if (plain := Metric(name, 3).screened_as)})
MAPS = {"euclidean": "WEIGHTS", "cosine": "DEVIATIONS", "sqeuclidean": "SPHERE"}
TYPES = ["u1", "i1", "u2", "i2", "u4", "i4", "f2", "f4", "f8"]


@pytest.fixture
def compiler():
    if not os.environ.get("CI"):
        pytest.importorskip("cuda.bindings")
    from mgknn.search.gpu import compiler

    return compiler


def served_by(name):
    if name.startswith(("sweep", "verify")):
        return NAMES
    in_float32 = name in ("measure", "round_queries", "scan_direct", "set_thresholds")
    return [metric for metric in SCREENED if in_float32 or Metric(metric).has_product_form]


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_portable_kernels_compile(compiler, monkeypatch, arch):
    options = compiler._options
    for file, source in compiler._sources().items():
        if (name := file.removesuffix(".cu")) in (file, "scan_wgmma", "scan_mma"):
            continue
        # Every metric that it serves and every row type, though not every pair of them.
        metrics = served_by(name) if b"METRIC" in source else ["euclidean"]
        types = TYPES if b" ROW" in source else ["f4"]
        count = max(len(metrics), len(types), len(ARCHITECTURES))
        pairs = zip(itertools.cycle(metrics), itertools.cycle(types))
        # Each architecture compiles every kernel, and its share of the pairs.
        share = itertools.islice(pairs, ARCHITECTURES.index(arch), count, len(ARCHITECTURES))
        for number, (metric, dtype) in enumerate(share):
            # Most of the time goes into optimising, which only the first of them is put through.
            quickly = ["-Ofc=max"] * (number > 0 and compiler.nvrtc.nvrtcVersion()[1] >= 13)
            monkeypatch.setattr(compiler, "_options", lambda *a, more=quickly: options(*a) + more)
            defines = compiler.row_defines(Metric(metric), np.dtype(dtype))
            defines |= {"WORK": "double" if dtype[1] > "2" else "float", "QUERY_BLOCK": 256}
            defines |= {"INTEGERS": int(dtype[1] == "1"), "PRUNED": int(metric == "euclidean")}
            defines |= {"MAP": MAPS.get(metric, "PLAIN"), "WHOLE": int(dtype == "u1"), "ROOM": 3072}
            defines |= {} if name.endswith(("sweep", "within")) else {"QUERY": "float"}
            assert compiler.compile_kernel(name, arch, defines).startswith(b"\x7fELF")


@pytest.mark.parametrize(
    ("arch", "width", "integers"),
    [
        *(("sm_90a", width, width in (9, 256)) for width in (9, 128, 256, 768, 5000)),
        *[("sm_80", 100, False), ("sm_80", 784, True), ("sm_120", 784, False)],
    ],
)
def test_the_tensor_core_kernels_compile(compiler, arch, width, integers):
    shape = shape_for(arch, width, integers, grouped=width in (128, 784))
    assert compiler.compile_kernel(shape.kernel, arch, shape.defines).startswith(b"\x7fELF")
    assert shape.shared_bytes <= (227 if arch == "sm_90a" else 99) * 1024


@pytest.mark.parametrize(("arch", "metric"), [("sm_90a", "yule"), ("sm_120", "hamming")])
def test_the_kernels_for_packed_bits_compile(compiler, arch, metric):
    shape = replace(shape_for(arch, 128, True), bits_of=metric)
    defines = compiler.row_defines(Metric(metric, packed=True), np.dtype("u1")) | {"MAP": "PLAIN"}
    for name, more in {
        shape.kernel: shape.defines,
        "confirm": {"QUERY": "double"},
        "verify": {},
    }.items():
        assert compiler.compile_kernel(name, arch, defines | more).startswith(b"\x7fELF")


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
