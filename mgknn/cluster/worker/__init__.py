"""What runs in each of Dask's workers."""
