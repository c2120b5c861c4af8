"""A fitted estimator again, from its index and what was kept of it."""

from __future__ import annotations

from typing import Any

import numpy as np

import mgknn
from mgknn.index.index import Index
from mgknn.storage import values
from mgknn.storage.contents import Header, Model


def estimator_class(name: str) -> Any:
    """None unless it is a public estimator, so a manifest can call for nothing else."""
    kind = getattr(mgknn, name) if name in mgknn.__all__ else None
    return kind if hasattr(kind, "_adopt") else None


def revive(header: Header, index: Index, settings: dict[str, Any]) -> Any:
    """The fitted estimator that `header` describes, with `settings` above its own parameters."""
    assert header.model is not None
    parameters = {name: values.decode(value) for name, value in header.model.parameters.items()}
    estimator = estimator_class(header.model.kind)(**(parameters | settings))
    if header.feature_names and all(isinstance(name, str) for name in header.feature_names):
        estimator.feature_names_in_ = np.array(header.feature_names, object)
    estimator._adopt(index)
    return estimator


def check_known(model: Model, where: str) -> None:
    kind = estimator_class(model.kind)
    unknown = sorted(model.parameters.keys() - set(kind._get_param_names())) if kind else []
    if kind is None or unknown:
        what = f"a {model.kind}" + f" with the parameters {unknown}" * bool(unknown)
        raise ValueError(f"{where} holds {what}, which this mgknn lacks. Upgrade mgknn to open it.")


#: Parameters that say where an estimator runs. Whoever loads or attaches it gives them anew.
PLACE = ("client", "device", "replicas", "timeout")
