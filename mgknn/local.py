"""Pickles of release 0.1.0 name this module."""

from mgknn.index.local import LocalShards

__all__ = ["LocalShards"]
