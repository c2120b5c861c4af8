"""The metrics of sets. A column is in a vector's set unless its value is zero.

Each is one division of whole numbers, so every device and path gives the same bits.
``kernels/booleans.cuh`` has the same formulas.
"""

from __future__ import annotations

import numpy as np

from mgknn.arrays import Array

NAMES = ("jaccard", "dice", "rogerstanimoto", "russellrao", "sokalsneath", "yule")


def keys(name: str, both: Array, in_query: Array, in_row: Array, width: int) -> Array:
    """From floating counts of the columns that are in both sets, and in each. 0/0 is 0."""
    if name == "russellrao":
        return (width - both) / width
    if name == "yule":
        apart = (in_query - both) * (in_row - both)
        return 2 * apart / np.maximum(1, both * (width - in_query - in_row + both) + apart)
    apart = in_query + in_row - 2 * both
    if name == "rogerstanimoto":
        return 2 * apart / (width + apart)
    weight = {"jaccard": 1, "dice": 2, "sokalsneath": 0.5}[name]
    return apart / np.maximum(1, apart + weight * both)
