"""The vectors that the screens work on. Some metrics are a plainer one of other vectors."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property

import cupy as cp
import numpy as np

from mgknn.arrays import Array
from mgknn.search import booleans, forms
from mgknn.search.frame import SAMPLE, Frame, choose_centre, sample_of, unit_vectors
from mgknn.search.gpu.compiler import C_TYPES, metric_defines
from mgknn.search.gpu.launch import TEAM, kernel
from mgknn.search.metrics import Metric
from mgknn.search.monitor import Monitor

#: Float32 must do for their values; see `least_size` in ``kernels/frame.cuh``.
_CHECKED = ("hamming", "canberra", "braycurtis")
#: These depend on the values themselves, not only on their differences.
_UNCENTRED = (*_CHECKED, *booleans.NAMES)
_MAPS = {"correlation": "DEVIATIONS", "haversine": "SPHERE"}


@dataclass(frozen=True)
class Space:
    """One block's rows as the screens see them. ``kernels/frame.cuh`` maps them as it reads."""

    metric: Metric
    #: Its metric is `Metric.screened_as`.
    frame: Frame
    #: The block's own, but for haversine and mahalanobis. Then, on the GPU too, `on_gpu` of the
    #: frame's centre; and for cosine, what normalises each row.
    rows: Array
    centre: Array
    directions: Array | None
    #: For mahalanobis, as ``kernels/whiten.cu`` takes it. The metric is then the Euclidean.
    whitening: Array | None = None

    @cached_property
    def defines(self) -> dict[str, str]:
        return _defines(self.metric, self.frame.metric)

    @cached_property
    def row_defines(self) -> dict[str, str]:
        return self.defines | {"ROW": C_TYPES[self.rows.dtype]}

    def queries(self, queries: Array, monitor: Monitor) -> Array:
        return _vectors(queries, self.metric, self.whitening, monitor)

    def score_slack(self) -> tuple[float, float, float]:
        constant, linear, square = self.frame.score_slack()
        return constant, linear, square + forms.ROOT_ERROR * (self.whitening is not None)

    def sample(self, size: int = SAMPLE) -> Array:
        """A few of the rows, on the host, as a centre is given."""
        return _sample(self.rows, self.metric, size)

    def in_frame(self, sample: Array) -> Array:
        return (sample - self.frame.centre) * _factors(self.metric) * self.frame.scale


@dataclass(frozen=True)
class Measures:
    """What is known of each row at fit: its centred norm before scaling, and a key to sort by."""

    space: Space
    norms: Array
    keys: Array


def measure(rows: Array, metric: Metric, monitor: Monitor, whole: bool) -> Measures | None:
    """None if the rows cannot be screened. If `whole`, they are bytes to centre into int8."""
    if (plain := metric.screened_as) is None:
        return None
    whitening = None
    if metric.name == "mahalanobis":
        with monitor.slow_step():
            if (root := forms.root_of(metric.weights)) is None:
                return None
            metric, whitening = plain, cp.asarray(np.vstack([choose_centre(rows, plain), root]))
    rows = _vectors(rows, metric, whitening, monitor)
    n_rows, width = rows.shape
    with monitor.slow_step():
        sample = _sample(rows, metric)
    if whole or metric.name in _UNCENTRED or whitening is not None:
        centre = np.full(width, 128.0 if whole and rows.dtype.kind == "u" else 0.0)
    else:
        centre = median(sample)
    placed, norms, keys = on_gpu(centre, metric), cp.empty(n_rows), cp.empty(n_rows)
    stored = 3 if metric.name == "correlation" else 1
    directions = cp.empty((n_rows, stored)) if plain.name == "cosine" else None
    kernel("measure", _defines(metric, plain) | {"ROW": C_TYPES[rows.dtype]}, monitor)(
        -(-n_rows * TEAM // 256), 256, rows, n_rows, width, placed, norms, keys, directions
    )
    with monitor.slow_step():
        if (frame := Frame.around(centre, float(norms.max()), plain)) is None:
            return None
        if metric.name in _CHECKED and float(keys.min()) * frame.scale < 2.0**-100:
            return None
    if metric.takes_bits:
        frame = replace(frame, scale=1.0)
    elif plain.name == "minkowski":
        frame = _for_powers(frame, (sample - centre) * _factors(metric))
    return Measures(Space(metric, frame, rows, placed, directions, whitening), norms, keys)


def median(sample: Array) -> Array:
    """Of vectors that are normalised already, if they need to be."""
    return choose_centre(sample, Metric("euclidean"))


def on_gpu(centres: Array, metric: Metric) -> Array:
    """One centre or several, each followed by the columns' factors if the metric has weights."""
    if metric.weights:
        factors = np.broadcast_to(_factors(metric), centres.shape)
        centres = np.concatenate([centres, factors], axis=-1)
    return cp.asarray(centres)


def _defines(metric: Metric, plain: Metric) -> dict[str, str]:
    kind = "WEIGHTS" if metric.weights else _MAPS.get(metric.name, "PLAIN")
    return {**metric_defines(plain), "MAP": kind}


def _factors(metric: Metric) -> Array:
    return np.array(metric.weights) ** (1 / metric.p) if metric.weights else np.ones(1)


def _vectors(values: Array, metric: Metric, whitening: Array | None, monitor: Monitor) -> Array:
    if whitening is not None:
        white, size = cp.empty(values.shape), np.int64(values.size)
        whiten = kernel("whiten", {"ROW": C_TYPES[values.dtype]}, monitor)
        whiten(-(-values.size // 256), 256, values, size, values.shape[1], whitening, white)
        return white
    if metric.name != "haversine":
        return values
    points = cp.empty((len(values), 3))
    to_sphere = kernel("to_sphere", {"ROW": C_TYPES[values.dtype]}, monitor)
    to_sphere(-(-len(values) // 256), 256, values, len(values), points)
    return points


def _sample(rows: Array, metric: Metric, size: int = SAMPLE) -> Array:
    sample = sample_of(rows, size)
    if metric.weights:
        # A centre must be 0 where the weight is, or a difference could overflow and give NaN.
        sample *= np.array(metric.weights) > 0
    if metric.name == "correlation":
        with np.errstate(all="ignore"):
            sample -= sample[:, :1].copy()
            sample -= sample.mean(axis=1, keepdims=True)
    return unit_vectors(sample) if metric.name in ("cosine", "correlation") else sample


def _for_powers(frame: Frame, centred: Array) -> Frame:
    """Powers are clipped to 2**±96, so a usual row's largest is brought to just under 2**64."""
    sizes = np.abs(centred).max(axis=1)
    if not sizes.any():
        return frame
    exponent = math.floor(64 / frame.metric.p - math.log2(np.median(sizes[sizes > 0])))
    return replace(frame, scale=min(frame.scale, 2.0 ** min(exponent, 1000)))
