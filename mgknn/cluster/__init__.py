"""Shards on Dask workers. docs/architecture.md shows how the parts fit."""
