"""How much memory rows take once they can be searched. Pure."""

from __future__ import annotations

from mgknn.search.metrics import Metric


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
        if metric.takes_bits:
            return 16 + 8 * -(-width // 64)
        return 40 if metric.name == "haversine" else 8
    # The tensor cores read rows in chunks of 128 bytes. Whether int8 serves shows only later.
    mapping = {"correlation": 16, "haversine": 24, "mahalanobis": 8 * width}.get(metric.name, 0)
    return 16 + mapping + 128 * -(-width // 64) * has_tensor_copy(metric, width)
