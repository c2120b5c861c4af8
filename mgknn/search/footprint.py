"""How much memory rows take once they can be searched. Pure."""

from __future__ import annotations

from mgknn.search.metrics import Metric


def row_bytes(width: int, itemsize: int, stored: int | None) -> int:
    """Of one row as it is kept. `stored` is how many values it has, if it is sparse."""
    return width * itemsize if stored is None else 8 + stored * (4 + itemsize)


def stored_in(nbytes: int, n_rows: int, itemsize: int) -> int:
    """About how many values each of so many sparse rows has, if together they take `nbytes`."""
    return max(0, -(-(nbytes - 8 * n_rows) // (max(1, n_rows) * (4 + itemsize))))


def sparse_bytes(n_rows: int, n_values: int) -> int:
    """Beside sparse rows themselves: their float64 copies, and their sizes."""
    return 16 * n_rows + 24 * n_values


def has_tensor_copy(metric: Metric, width: int) -> bool:
    """Below four columns fp16 excludes too little, and skipping tiles is quicker anyway."""
    return metric.is_screened_by_product and width >= 4


def screening_bytes(metric: Metric, width: int, on_cpu: bool) -> int:
    """For one row, beside the row itself: its screening copy, and its place in the order."""
    if metric.packed:
        return 16 + (8 * -(-width // 8) if on_cpu else 128 * -(-width // 128))
    if on_cpu:
        mapped = metric.name == "correlation" or (metric.name == "minkowski" and metric.p == 2)
        if metric.has_product_form or mapped:
            return 8 + 4 * (width + 2)
        if metric.name in ("manhattan", "chebyshev"):
            return 16 + 2 * width
        if metric.takes_bits:
            return 16 + 8 * -(-width // 64)
        return 40 if metric.name == "haversine" else 8
    # The tensor cores read rows in chunks of 128 bytes. Whether int8 serves shows only later.
    mapping = {"correlation": 16, "haversine": 24, "mahalanobis": 8 * width}.get(metric.name, 0)
    return 16 + mapping + 128 * -(-width // 64) * has_tensor_copy(metric, width)
