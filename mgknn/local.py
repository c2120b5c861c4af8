"""Pickles with no state version name this module. See `mgknn.index.old_pickles`."""

from mgknn.index.old_pickles import LocalShards

__all__ = ["LocalShards"]
