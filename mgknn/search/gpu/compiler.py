"""Compiling the kernels with NVRTC, and keeping the results. It needs neither a GPU nor CuPy.

CuPy's own compiler cannot target ``sm_90a``, which ``wgmma`` needs.
"""

from __future__ import annotations

import atexit
import functools
import hashlib
import os
import shutil
import tempfile
import uuid
from collections.abc import Mapping
from contextlib import suppress
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np
from cuda.bindings import nvrtc

from mgknn.search.metrics import Metric

C_TYPES: dict[np.dtype[Any], str] = {
    np.dtype("uint8"): "unsigned char",
    np.dtype("int8"): "signed char",
    np.dtype("uint16"): "unsigned short",
    np.dtype("int16"): "short",
    np.dtype("uint32"): "unsigned int",
    np.dtype("int32"): "int",
    np.dtype("float16"): "Half",
    np.dtype("float32"): "float",
    np.dtype("float64"): "double",
}


def row_defines(metric: Metric, dtype: np.dtype[Any]) -> dict[str, str]:
    return {**metric_defines(metric), "ROW": C_TYPES[dtype]}


def metric_defines(metric: Metric) -> dict[str, str]:
    return {"METRIC": metric.name.upper()} | ({"PACKED": "1"} if metric.packed else {})


@functools.cache
def _sources() -> dict[str, bytes]:
    folder = resources.files("mgknn.search").joinpath("kernels")
    return {f.name: f.read_bytes() for f in folder.iterdir() if f.name.endswith((".cu", ".cuh"))}


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0] != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise RuntimeError(f"NVRTC failed: {result[0].name}")
    return result[-1]


def compile_kernel(name: str, arch: str, defines: Mapping[str, object]) -> bytes:
    """The machine code of ``kernels/<name>.cu``."""
    headers = {n.encode(): text for n, text in _sources().items() if n.endswith(".cuh")}
    source = _sources()[f"{name}.cu"]
    program = _checked(
        nvrtc.nvrtcCreateProgram(
            source, f"{name}.cu".encode(), len(headers), list(headers.values()), list(headers)
        )
    )
    try:
        options = [option.encode() for option in _options(arch, defines)]
        if nvrtc.nvrtcCompileProgram(program, len(options), options)[0]:
            log = bytearray(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
            nvrtc.nvrtcGetProgramLog(program, log)
            raise RuntimeError(f"Could not compile {name}.cu for {arch}:\n{log.decode()}")
        cubin = bytearray(_checked(nvrtc.nvrtcGetCUBINSize(program)))
        _checked(nvrtc.nvrtcGetCUBIN(program, cubin))
        return bytes(cubin)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _options(arch: str, defines: Mapping[str, object]) -> list[str]:
    # The compiler may not fuse on its own: two kernels must round one expression alike.
    return [
        f"-arch={arch}",
        "-std=c++17",
        "--fmad=false",
        *(f"-D{n}={defines[n]}" for n in defines),
    ]


def cubin_path(name: str, arch: str, defines: Mapping[str, object]) -> Path:
    """A file with the kernel's machine code, compiled now unless it is cached."""
    recipe = (sorted(_sources().items()), _options(arch, defines), nvrtc.nvrtcVersion()[1:])
    stem = f"{name}-{_digest(repr(recipe).encode())}"
    # A file's name ends in the digest of its contents, so a damaged one is never loaded.
    for path in _cache().glob(f"{stem}-*.cubin"):
        with suppress(OSError):
            if path.stem.endswith(_digest(path.read_bytes())):
                return path
    cubin = compile_kernel(name, arch, defines)
    file_name = f"{stem}-{_digest(cubin)}.cubin"
    try:
        return _write(_cache() / file_name, cubin)
    except OSError:
        return _write(_temporary_cache() / file_name, cubin)


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:24]


def _write(path: Path, data: bytes) -> Path:
    draft = path.with_name(f".{uuid.uuid4().hex}")
    try:
        draft.write_bytes(data)
        return draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _cache() -> Path:
    try:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "mgknn")
        folder.mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            return folder
    except (OSError, RuntimeError):
        pass
    return _temporary_cache()


@functools.cache
def _temporary_cache() -> Path:
    folder = tempfile.mkdtemp(prefix="mgknn-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)
