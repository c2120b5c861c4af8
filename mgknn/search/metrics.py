"""The metrics, and the names that users give them."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np

from mgknn.arrays import Array, namespace
from mgknn.errors import Refusal
from mgknn.search import booleans, forms
from mgknn.search.functions import INCOMPARABLE as INCOMPARABLE
from mgknn.search.functions import Function, is_function

#: Those that the kernels serve too.
NAMES = (
    "euclidean",
    "sqeuclidean",
    "cosine",
    "inner_product",
    "manhattan",
    "chebyshev",
    "minkowski",
    "correlation",
    "hamming",
    "canberra",
    "braycurtis",
    "haversine",
    "nan_euclidean",
    "mahalanobis",
    *booleans.NAMES,
)
#: Only for estimators.
PRECOMPUTED, CALLABLE = "precomputed", "callable"
SAVED = (*NAMES, PRECOMPUTED)
#: Those that take sparse rows and queries.
SPARSE = "euclidean", "sqeuclidean", "cosine", "inner_product", "manhattan"
_PARAMETERS = {"minkowski": ("p", "w"), "seuclidean": ("V",), "mahalanobis": ("VI", "V")}
_ALIASES = {
    "l2": "euclidean",
    "l1": "manhattan",
    "cityblock": "manhattan",
    "infinity": "chebyshev",
    "p": "minkowski",
    "tanimoto": "jaccard",
    "sokalmichener": "rogerstanimoto",
}
_PLAINER = {"correlation": "cosine", "haversine": "euclidean", "mahalanobis": "euclidean"}
_NAME_OF_POWER = {1.0: "manhattan", 2.0: "euclidean", math.inf: "chebyshev"}


@dataclass(frozen=True)
class Metric:
    """One of the names above. `p` is the power of a minkowski metric that has no other name."""

    name: str
    p: float = 0.0
    #: One a column, for a weighted minkowski metric. For mahalanobis, its matrix row by row.
    weights: tuple[float, ...] = ()

    #: For `CALLABLE`.
    function: Function | None = None
    #: Whether the rows are kept as bits, eight a byte; and the user's width, if that is one value
    #: a bit rather than those bytes.
    packed: bool = False
    bits: int = 0

    @classmethod
    def resolve(cls, name: object, p: object = 2, parameters: object = None) -> Metric:
        if is_function(name) or (isinstance(name, str) and name == PRECOMPUTED):
            raise ValueError(
                f"Got the unsupported metric {name!r}: only the estimators, such as "
                "NearestNeighbors, take precomputed distances and callable metrics."
            )
        names = {*NAMES, *_PARAMETERS, *_ALIASES}
        if not isinstance(name, str) or name not in names:
            known = ", ".join(sorted(names))
            raise ValueError(f"Unknown or unsupported metric {name!r}. The metrics are: {known}.")
        if not isinstance(given := {} if parameters is None else parameters, Mapping):
            raise TypeError(f"metric_params must be a dict or None, not {parameters!r}.")
        check_parameters(name, given, _PARAMETERS.get(name := _ALIASES.get(name, name), ()))
        if name == "seuclidean":
            return cls("minkowski", 2.0, forms.inverse_variances(given.get("V")))
        if name == "mahalanobis":
            return cls(name, weights=forms.inverse_covariance(given.get("VI"), given.get("V")))
        if name != "minkowski":
            return cls(name)
        p, weights = given.get("p", p), given.get("w")
        if not isinstance(p, Real) or not float(p) > 0:
            raise ValueError(f"The minkowski metric needs p greater than 0, not {p!r}.")
        power = float(p)
        if weights is not None:
            return cls(name, power, _checked_weights(weights, power))
        return cls(_NAME_OF_POWER[power]) if power in _NAME_OF_POWER else cls(name, power)

    @property
    def takes_bits(self) -> bool:
        return self.name == "hamming" or self.name in booleans.NAMES

    def of_packed_rows(self) -> Metric:
        """For rows and queries that the user has packed."""
        if not self.takes_bits:
            known = ", ".join(("hamming", *booleans.NAMES))
            raise ValueError(f"packed=True needs a metric of bits ({known}), not {self.name}.")
        return replace(self, packed=True)

    def of_booleans(self, width: int) -> Metric:
        """For rows of so many booleans, which are packed for the user if it `takes_bits`."""
        return replace(self, packed=True, bits=width) if self.takes_bits else self

    def n_bits(self, width: int) -> int:
        """The columns that are compared, in rows that are kept so wide."""
        return self.bits or (8 * width if self.packed else width)

    def check_width(self, width: int) -> None:
        if self.name == "haversine" and width != 2:
            raise Refusal(
                "Haversine distance only valid in 2 dimensions, latitude and longitude in "
                f"radians, but X has {width}."
            )
        if self.name == "mahalanobis":
            if (side := math.isqrt(len(self.weights))) != width:
                raise Refusal(f"VI or V is {side} x {side}, but X has {width} features.")
        elif self.weights and len(self.weights) != width:
            raise Refusal(
                f"The size of w, or of seuclidean's V, must match the number of features "
                f"({width}), but len(w) = {len(self.weights)}."
            )

    def check_sparse(self, name: str = "X") -> None:
        if self.name not in SPARSE:
            what = f"the metric {self.name!r}"
            if self.name == "minkowski":
                what = "a metric with w or V" if self.weights else f"{what} with p={self.p:g}"
            raise Refusal(
                f"Sparse data was passed for {name}, but {what} takes only dense rows. Use one of "
                f"{', '.join(SPARSE)}; or toarray(), if the data fits in memory that way."
            )

    def device(self, choice: str) -> str:
        """What ``device=choice`` comes to."""
        if self.name in NAMES:
            return choice
        if choice == "gpu":
            raise Refusal(
                f"device='gpu', but the metric {self.name!r} is searched only on the CPU."
            )
        return "cpu"

    def check_savable(self) -> None:
        if self.function:
            raise TypeError(
                "A callable metric or a DistanceMetric cannot be saved or published, as only a "
                "pickle could hold it. Pickle the estimator, or fit it with a metric's name."
            )

    @property
    def takes_gaps(self) -> bool:
        """Whether rows and queries may hold NaN."""
        return self.function.takes_gaps if self.function else self.name == "nan_euclidean"

    @property
    def ties_at_zero(self) -> bool:
        """Whether a row's distance from the zero vector depends only on which values are 0."""
        return self.name in ("canberra", "braycurtis")

    @property
    def keeps_integers(self) -> bool:
        """Whether rows of 64-bit integers stay so. As float64, unequal values could be equal."""
        return self.name == "hamming" and not self.packed

    @property
    def input_options(self) -> dict[str, bool]:
        """What the checking of rows has to know of it."""
        return {"gaps": self.takes_gaps, "integers": self.keeps_integers}

    @property
    def shown(self) -> Callable[[Array], Array]:
        """Turns keys into the distances, or the products, that a user sees."""
        if self.name == "inner_product":
            return operator.neg
        return with_nan if self.takes_gaps else _unchanged

    @property
    def has_moderate_terms(self) -> bool:
        """For minkowski: whether p leaves its powers some range in float32, and no weight can make
        a term count that has underflowed, or the other way round."""
        weights = [weight for weight in self.weights or [1] if weight] or [0]
        return 1 / 4 <= self.p <= 32 and min(weights) >= 2.0**-100 and max(weights) <= 2.0**100

    @property
    def screened_as(self) -> Metric | None:
        """The metric that a GPU screens by, of vectors that stand for the rows; if there is one."""
        if self.name == "minkowski":
            return Metric.resolve(self.name, self.p) if self.has_moderate_terms else None
        if self.name in ("nan_euclidean", PRECOMPUTED, CALLABLE):
            return None
        return Metric(_PLAINER.get(self.name, self.name))

    @property
    def is_screened_by_product(self) -> bool:
        """Whether a matrix product can rank the rows, or vectors that stand for them."""
        return (plain := self.screened_as) is not None and plain.has_product_form

    @property
    def has_product_form(self) -> bool:
        """Whether a matrix product can rank the rows."""
        return self.name in ("euclidean", "sqeuclidean", "cosine", "inner_product")


def _unchanged(keys: Array) -> Array:
    return keys


def with_nan(keys: Array) -> Array:
    return namespace(keys).where(keys == INCOMPARABLE, math.nan, keys)


def check_parameters(metric: object, given: Mapping[str, Any], known: Collection[str]) -> None:
    if odd := [name for name, value in given.items() if name not in known and value is not None]:
        raise ValueError(
            f"metric_params {odd} are not supported for the metric {metric!r}, which takes "
            f"{' and '.join(map(repr, known)) or 'none'}."
        )


def _checked_weights(weights: object, p: float) -> tuple[float, ...]:
    values = np.asarray(weights)
    if values.ndim != 1 or not len(values) or values.dtype.kind not in "biuf":
        raise ValueError(f"w must hold one number a feature, not {weights!r}.")
    if not (np.isfinite(values) & (values >= 0)).all():
        raise ValueError("w cannot contain negative weights, NaN or infinity.")
    if p == math.inf:
        raise ValueError("A weighted minkowski metric needs a finite p.")
    return tuple(map(float, values))
