"""Whether the Dask that is installed is one that mgknn's cluster code can run on."""

from __future__ import annotations

import functools
import pkgutil
import warnings

import dask
import distributed
from packaging.version import Version

from mgknn.errors import ClusterError

#: The oldest, which RAPIDS pins, and the newest. The test group in pyproject.toml keeps to them.
TESTED = "2026.7.1", "2026.11.0"
INSTALL = f'Install a tested one: pip install "dask[distributed]>={TESTED[0]},<={TESTED[1]}".'

#: What this package uses that can be looked up with no cluster running.
NEEDED = (
    "distributed:Client._instances",
    "distributed:Client._send_to_scheduler",
    "distributed:LocalCluster._instances",
    "distributed:LocalCluster._update_worker_status",
    "distributed:Nanny.plugin_add",
    "distributed:Scheduler._instances",
    "distributed:Scheduler._track_retire_worker",
    "distributed:Scheduler.adaptive_target",
    "distributed:Scheduler.client_releases_keys",
    "distributed:Scheduler.report",
    "distributed:Worker._instances",
    "distributed:Worker.plugin_add",
    "distributed.comm.tcp:TCP.max_shard_size",
    "distributed.comm.tcp:_add_frames_header",
    "distributed.comm.utils:to_frames",
    "distributed.core:ConnectionPool.connect",
    "distributed.core:ConnectionPool.remove",
    "distributed.core:ConnectionPool.reuse",
    "distributed.core:Status.dont_reply",
    "distributed.core:send_recv",
    "distributed.deploy.cluster:Cluster._update_worker_status",
    "distributed.diskutils:WorkSpace.new_work_dir",
    "distributed.http.scheduler.prometheus.core:PrometheusHandler._collectors",
    "distributed.protocol.serialize:Serialize",
    "distributed.protocol.serialize:Serialized",
    "distributed.protocol.serialize:ToPickle",
    "distributed.protocol.serialize:deserialize",
    "distributed.utils:thread_state",
)


def is_tested(version: str) -> bool:
    return Version(TESTED[0]) <= Version(version) <= Version(TESTED[1])


def untested() -> str | None:
    """A sentence, if this Dask is outside the tested range."""
    for package in distributed, dask:
        if not is_tested(package.__version__):
            return (
                f"mgknn is tested with Dask {TESTED[0]} to {TESTED[1]}, but {package.__name__} "
                f"is {package.__version__}."
            )
    return None


def lacking() -> str | None:
    """A sentence, if this Dask lacks something."""
    missing = []
    for name in NEEDED:
        try:
            pkgutil.resolve_name(name)
        except (ImportError, AttributeError):
            missing.append(name.replace(":", "."))
    if not missing:
        return None
    return f"Dask {distributed.__version__} lacks {', '.join(missing)}, which mgknn needs."


@functools.cache
def check() -> None:
    """Before a process first uses a cluster. Searches in one process need none of this."""
    if problem := lacking():
        raise ClusterError(f"{problem} {INSTALL}")
    if doubt := untested():
        warnings.warn(f"{doubt} It may hang or fail. {INSTALL}", RuntimeWarning, stacklevel=2)
