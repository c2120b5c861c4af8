"""How much memory rows take once they can be searched. Pure."""

from __future__ import annotations

from mgknn.search.metrics import Metric


def screening_bytes(metric: Metric, width: int, on_cpu: bool) -> int:
    """For one row, beside the row itself: its screening copy, and its place in the order."""
    if on_cpu:
        mapped = metric.name == "correlation" or (metric.name == "minkowski" and metric.p == 2)
        if metric.has_product_form or mapped:
            return 8 + 4 * (width + 2)
        if metric.name == "hamming":
            return 8 + 8 * -(-width // 64)
        return 40 if metric.name == "haversine" else 8
    # The tensor cores read fp16 rows in chunks of 128 bytes.
    return 16 + 128 * -(-width // 64) * (metric.has_product_form and width > 8)
