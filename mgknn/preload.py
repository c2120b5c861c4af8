"""``dask scheduler --preload mgknn.preload``: serve the saved indexes in ``mgknn.serve``."""

from mgknn.cluster.scheduler.serving import dask_setup, dask_teardown

__all__ = ["dask_setup", "dask_teardown"]
