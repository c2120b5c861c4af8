"""What runs in each of Dask's nannies, beside its worker's process."""
