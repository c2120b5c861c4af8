"""Starting a cluster on this machine."""

from __future__ import annotations

import importlib.util
import logging
import os
import warnings
from numbers import Integral
from typing import Any

import dask.config
from dask.system import CPU_COUNT
from distributed import Client, LocalCluster
from distributed.system import MEMORY_LIMIT

from mgknn.cluster.protocol import dask_internals
from mgknn.cluster.protocol.transports import device_buffers
from mgknn.errors import ClusterError
from mgknn.search import devices, driver
from mgknn.settings import Limits


def local_cluster(
    n_workers: int | None = None, device: str = "auto", protocol: str = "tcp"
) -> Client:
    """Start workers on this machine, which with TCP listen on the loopback interface only.

    In a script, call it under ``if __name__ == "__main__":``, as workers import the script.

    Parameters
    ----------
    n_workers : int, optional
        By default one for each GPU or, on the CPU, one for each core up to eight. More workers
        than GPUs share them in turn.
    device : {"auto", "gpu", "cpu"}, default "auto"
        ``"auto"`` takes the GPUs if they can be used, and else the CPU. With ``"cpu"`` the
        workers see no GPU.
    protocol : {"tcp", "ucx"}, default "tcp"
        How the processes talk. UCX needs mgknn's ``ucx12`` or ``ucx13`` extra.

    Returns
    -------
    distributed.Client
        It becomes the current client. Closing it closes the cluster.

    Raises
    ------
    ValueError
        If an argument is wrong; if no GPU can be used, though ``device="gpu"`` or the setting
        ``mgknn.require-gpu`` asks for one; or if UCX is not installed, or Dask's settings require
        encryption.
    ClusterError
        If a worker fails to start, or has not started within ``mgknn.busy-timeout``; or if the
        installed Dask lacks something that mgknn needs.

    Warns
    -----
    RuntimeWarning
        If a GPU is present but cannot be used, or mgknn has not been tested with this Dask.
    UserWarning
        With UCX, which listens on every interface, unencrypted.

    Examples
    --------
    >>> import mgknn
    >>> with mgknn.local_cluster(1, device="cpu") as client:
    ...     index = mgknn.Index.build([[0], [1], [5]], client=client)
    ...     distances, positions = index.search([[4]], k=2)
    >>> positions
    array([[2, 1]])
    """
    if n_workers is not None and not (isinstance(n_workers, Integral) and n_workers > 0):
        raise ValueError(f"n_workers must be None or a positive integer, not {n_workers!r}.")
    if protocol not in ("tcp", "tcp://", "ucx", "ucx://"):
        raise ValueError(f"protocol must be 'tcp' or 'ucx', not {protocol!r}.")
    if ucx := protocol.startswith("ucx"):
        _consent_to_ucx()
    dask_internals.support.check()
    patience = Limits.current().busy
    chosen = devices.select_for_workers(device)
    if chosen.warning:
        warnings.warn(chosen.warning, RuntimeWarning, stacklevel=2)
    gpus = _visible_gpus() if chosen.kind == "gpu" else []
    count = int(n_workers or len(gpus) or min(CPU_COUNT, 8))
    options: dict[str, Any] = {
        "n_workers": count,
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
        "silence_logs": logging.WARNING,
        "protocol": "ucx" if ucx else "tcp",
        "death_timeout": patience,
    }
    try:
        if count <= len(gpus) and _has_dask_cuda():
            # With its one thread, the GPU would be idle between two blocks of a lazy result.
            options["threads_per_worker"] = 2
            cluster = importlib.import_module("dask_cuda").LocalCUDACluster(**options)
        else:
            # UCX offers GPU memory only if the context is there before it starts.
            options["config"] = {"distributed-ucxx": {"create-cuda-context": ucx and bool(gpus)}}
            cluster = _SharingCluster(gpus, **options)
    except (RuntimeError, TimeoutError) as error:
        raise ClusterError(
            f"The local cluster did not start: {error} The workers' output says why. In a script, "
            'call local_cluster under `if __name__ == "__main__":`.'
        ) from error
    try:
        return _OwningClient(cluster, patience)
    except BaseException:
        cluster.close(timeout=patience)
        raise


def _consent_to_ucx() -> None:
    device_buffers.check_allowed(
        "ucx://", bool(dask.config.get("distributed.comm.require-encryption"))
    )
    device_buffers.check_installed()
    warnings.warn(
        "UCX listens on every network interface, with no encryption, and whoever reaches a Dask "
        "cluster can run code on it. Use it only on a trusted network or behind a firewall.",
        UserWarning,
        stacklevel=3,
    )


def _has_dask_cuda() -> bool:
    return importlib.util.find_spec("dask_cuda") is not None


def _visible_gpus() -> list[str]:
    count, listed = driver.gpu_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return listed.split(",")[:count] if listed else [str(number) for number in range(count)]


class _SharingCluster(LocalCluster):
    """Owns which worker gets which GPU: they go in turn, which dask-cuda does only while there are
    enough to go round."""

    def __init__(self, gpus: list[str], n_workers: int, **options: Any) -> None:
        self._gpus = gpus
        # Only scaling goes through new_worker_spec.
        share = {"threads_per_worker": max(1, CPU_COUNT // n_workers)}
        super().__init__(n_workers=0, memory_limit=MEMORY_LIMIT // n_workers, **share, **options)
        try:
            self.scale(n_workers)
            self.sync(self._until_started)
        except BaseException:
            self.close(timeout=options["death_timeout"])
            raise

    async def _until_started(self) -> None:
        await self

    def new_worker_spec(self) -> dict[Any, Any]:
        ((name, spec),) = super().new_worker_spec().items()
        gpu = self._gpus[len(self.worker_spec) % len(self._gpus)] if self._gpus else ""
        return {
            name: {**spec, "options": {**spec["options"], "env": {"CUDA_VISIBLE_DEVICES": gpu}}}
        }


class _OwningClient(Client):
    """Owns its cluster, and gives that `patience` seconds to close with it."""

    def __init__(self, cluster: Any, patience: float) -> None:
        self._patience = patience
        super().__init__(cluster)

    def close(self, *arguments: Any, **keywords: Any) -> Any:
        cluster = self.cluster
        try:
            return super().close(*arguments, **keywords)
        finally:
            if cluster is not None and not self.asynchronous:
                cluster.close(timeout=self._patience)
