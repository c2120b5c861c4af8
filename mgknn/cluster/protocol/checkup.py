"""What ``mgknn doctor`` finds out inside one process."""

from __future__ import annotations

import asyncio
import importlib
import importlib.util
import platform
from collections.abc import Callable
from dataclasses import dataclass, field

import dask.config
import numpy as np

from mgknn import settings
from mgknn.arrays import Array
from mgknn.cluster.protocol.dask_internals import support
from mgknn.cluster.protocol.transports.nccl_binding import Binding
from mgknn.search import devices, driver
from mgknn.search.block import Block
from mgknn.search.engine import open_searcher
from mgknn.search.metrics import Metric
from mgknn.search.monitor import Monitor

#: Each transport's module, and the stem of the extras that bring it.
_TRANSPORTS = {"UCX": ("distributed_ucxx", "ucx"), "NCCL": ("nccl.core", "nccl")}


@dataclass(frozen=True)
class Finding:
    """One line of the report. It owns the verdict on its subject."""

    subject: str
    fact: str
    #: What to do, if something is wrong.
    fix: str | None = None
    #: What to do about something that may well work, and so does not fail the examination.
    advice: str | None = None

    @property
    def label(self) -> str:
        return "FAIL" if self.fix else "warn" if self.advice else "ok"


@dataclass(frozen=True)
class Findings:
    """What one process has found. It owns no verdict on the versions, which the caller compares."""

    versions: dict[str, str]
    checks: list[Finding] = field(default_factory=list)


def versions() -> dict[str, str]:
    names = "mgknn", "dask", "distributed", "numpy"
    found = {name: importlib.import_module(name).__version__ for name in names}
    return {"python": platform.python_version(), **found}


def examine() -> Findings:
    transports = [_transport(name, *_TRANSPORTS[name]) for name in _TRANSPORTS]
    return Findings(versions(), [_dask(), *_gpu(), *transports, try_search(_search_here)])


async def examine_in_thread() -> Findings:
    """Dask runs this on the worker's event loop, which a first compilation must not hold up."""
    return await asyncio.to_thread(examine)


async def versions_only() -> Findings:
    return Findings(versions(), [_dask()])


def _dask() -> Finding:
    if problem := support.lacking():
        return Finding("Dask", problem, support.INSTALL)
    if doubt := support.untested():
        return Finding("Dask", doubt, advice=support.INSTALL)
    return Finding("Dask", f"in the tested range, {' to '.join(support.TESTED)}")


def _gpu() -> list[Finding]:
    if not (count := driver.gpu_count()):
        if failure := driver.failure():
            return [Finding("GPU", failure, devices.MEND_DRIVER)]
        if settings.flag("require-gpu"):
            return [Finding("GPU", "none visible, but mgknn.require-gpu is on", devices.FIND_GPU)]
        hint = "if there should be one, check nvidia-smi and CUDA_VISIBLE_DEVICES"
        return [Finding("GPU", f"none visible, so searches use the CPU; {hint}")]
    try:
        if problem := devices.gpu_problem():
            advice = driver.install_advice("cuda")
            return [Finding("GPU", f"{count} visible"), Finding("CuPy", problem, advice)]
        device = devices.select("gpu")
    except Exception as error:
        return [Finding("GPU", _one_line(error), "Free its memory, or restart this process.")]
    cupy = importlib.import_module("cupy")
    major, minor = divmod(cupy.cuda.runtime.driverGetVersion() // 10, 100)
    return [
        Finding("GPU", f"{device.name}, of {count} visible"),
        Finding("CuPy", f"{cupy.__version__}, on a driver for CUDA {major}.{minor}"),
    ]


def _transport(name: str, module: str, extra: str) -> Finding:
    install = driver.install_advice(extra)
    if importlib.util.find_spec(module.partition(".")[0]) is None:
        if dask.config.get("mgknn.exchange") == extra:
            return Finding(name, "not installed, but mgknn.exchange wants it", install)
        return Finding(name, f"not installed (optional: mgknn's {extra}12 or {extra}13 extra)")
    try:
        importlib.import_module(module)
        if extra == "nccl" and driver.gpu_count():
            Binding()  # It loads the library itself, and checks its version.
    except Exception as error:
        return Finding(name, _one_line(error), install)
    return Finding(name, "installed")


def _search_here(rows: Array, queries: Array, k: int) -> tuple[Array, str]:
    device = devices.select("auto")
    searcher = open_searcher(Block(rows), Metric("euclidean"), device, Monitor(), copy=True)
    return searcher.search(queries, k, Monitor()).positions, f"on the {device.name}"


def try_search(search: Callable[[Array, Array, int], tuple[Array, str]]) -> Finding:
    """`search` returns the neighbours' positions, and where it ran."""
    rows, queries = np.split(np.random.default_rng(0).normal(size=(2016, 64)).astype("f4"), [2000])
    squares = ((queries[:, None].astype(np.float64) - rows) ** 2).sum(axis=2)
    try:
        positions, where = search(rows, queries, 5)
    except Exception as error:
        return Finding("search", _one_line(error), "Mend what else is listed, and see the logs.")
    if not np.array_equal(positions, np.argsort(squares, axis=1)[:, :5]):
        return Finding("search", f"WRONG {where}", "Do not use this machine; report it as a bug.")
    return Finding("search", f"exact {where}")


def _one_line(error: Exception) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())
