"""The metrics, and the names that users give them."""

from __future__ import annotations

import math
from dataclasses import dataclass
from numbers import Real

NAMES = (
    "euclidean",
    "sqeuclidean",
    "cosine",
    "inner_product",
    "manhattan",
    "chebyshev",
    "minkowski",
)
_ALIASES = {
    "l2": "euclidean",
    "l1": "manhattan",
    "cityblock": "manhattan",
    "infinity": "chebyshev",
    "p": "minkowski",
}
_NAME_OF_POWER = {1.0: "manhattan", 2.0: "euclidean", math.inf: "chebyshev"}


@dataclass(frozen=True)
class Metric:
    """One of `NAMES`. `p` is the power of a minkowski metric that has no other name."""

    name: str
    p: float = 0.0

    @classmethod
    def resolve(cls, name: object, p: object = 2) -> Metric:
        if not isinstance(name, str) or _ALIASES.get(name, name) not in NAMES:
            known = ", ".join(sorted([*NAMES, *_ALIASES]))
            raise ValueError(f"Unknown or unsupported metric {name!r}. The metrics are: {known}.")
        name = _ALIASES.get(name, name)
        if name != "minkowski":
            return cls(name)
        if not isinstance(p, Real) or not float(p) > 0:
            raise ValueError(f"The minkowski metric needs p greater than 0, not {p!r}.")
        power = float(p)
        return cls(_NAME_OF_POWER[power]) if power in _NAME_OF_POWER else cls(name, power)

    @property
    def has_product_form(self) -> bool:
        """Whether a matrix product can rank the rows."""
        return self.name in ("euclidean", "sqeuclidean", "cosine", "inner_product")
