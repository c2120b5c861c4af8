"""Pickles from before the state had a version, which hold private objects as they then were.

Only the objects' stored fields are read, by the names that they had, so the classes may change as
long as they can be imported under `NAMES` and take any ``__dict__``. If one moves, leave an empty
class in its place.
"""

from __future__ import annotations

from typing import Any, NamedTuple

#: Every name of ours that such a pickle can hold, besides the public classes of `compat.cuml`.
NAMES = {
    "mgknn.estimators.classifier": ("KNeighborsClassifier", "RadiusNeighborsClassifier"),
    "mgknn.estimators.nearest": ("NearestNeighbors",),
    "mgknn.estimators.regressor": ("KNeighborsRegressor", "RadiusNeighborsRegressor"),
    "mgknn.estimators.transformers": ("KNeighborsTransformer", "RadiusNeighborsTransformer"),
    "mgknn.index": ("Index",),
    "mgknn.inputs.dataset": ("Description",),
    "mgknn.inputs.targets": ("Labels", "Values"),
    "mgknn.local": ("LocalShards",),
    "mgknn.search.block": ("Block",),
    "mgknn.search.metrics": ("Metric",),
    "mgknn.storage.ids": ("Ids",),
}


class LocalShards(NamedTuple):
    """Stands for the class of that name, which pickled as a call with these arguments."""

    block: Any
    metric: Any
    device: str


def upgraded(state: dict[str, Any]) -> dict[str, Any]:
    """Takes an index's own entries out of `state`, and gives them as state version 1 has them."""
    block, described = state.pop("_shards").block, vars(state.pop("_described"))
    arrays, targets = {} if block is None else vars(block), described["targets"]
    state.pop("_closed", None)
    return {
        "rows": arrays.get("rows"),
        "y": arrays.get("payload", {}).get("y"),
        "metric": vars(state.pop("_metric")),
        "targets": targets and {"kind": type(targets).__name__.lower(), **vars(targets)},
        "columns": state.pop("_columns", None),
        **{name: described[name] for name in ("sizes", "width", "dtype")},
        **{name: state.pop(f"_{name}") for name in ("device", "timeout", "lazy", "on_gpu")},
    }
