"""Exact search of one block of rows on one device. Nothing here knows of Dask."""
