"""Every interval of the GPU's screens holds the true score, on data that is hard on them."""

import numpy as np
import pytest

from mgknn.search.block import Block
from mgknn.search.frame import Frame
from mgknn.search.metrics import Metric
from mgknn.search.monitor import Monitor
from tests.datasets import HARD, far_blobs, gaussian, pixels, rows_and_queries, trend
from tests.oracle import distances_from
from tests.search.test_gpu import PRODUCT_METRICS, cp, tensor_cores

pytestmark = pytest.mark.gpu
__all__ = ["cp", "tensor_cores"]
ROWS = 1024


def intervals(cp, X, Q, metric, pick=lambda rows: rows.first_screen(1, 1, None, Monitor())):
    """The screen, the queries that it takes, and for each of them every row's two ends."""
    from mgknn.search.gpu.lists import Lists
    from mgknn.search.gpu.resident import Resident

    screen = pick(Resident(Block(cp.asarray(X)), metric, monitor := Monitor()))
    lists = Lists(len(Q), screen.query_block, ROWS, 0, monitor)
    screen.open(cp.asarray(Q, np.float64), lists, monitor)((1, 3), cp.arange(8, dtype=np.int32))
    _, slots, values, _ = lists.arguments
    slots, values = (cp.ndarray((len(Q), ROWS), t, m) for t, m in [("i4", slots), ("f8", values)])
    opened = lists.counts.get() == ROWS
    assert opened.sum() > len(Q) / 2
    rows = slots.get()[opened] if screen.order is None else screen.order.get()[slots.get()[opened]]
    ends = np.take_along_axis(values.get()[opened], rows.argsort(axis=1), axis=1)
    lower, upper = ends.view(np.float32).reshape(-1, ROWS, 2).transpose(2, 0, 1)
    return screen, Q[opened].astype(np.float64), lower, upper


def check_products(cp, X, Q, metric):
    """Returns the screen, and its widest interval in the units of the data."""
    screen, Q, lower, upper = intervals(cp, X, Q, Metric(metric))
    frame = screen.space.frame
    true = frame.queries(Q).astype(np.longdouble) @ frame.rows(X)[0].T.astype(np.longdouble)
    assert ((lower <= true) & (true <= upper)).all()
    return screen, float((upper - lower).max()) / frame.scale**2


@pytest.mark.parametrize("metric", PRODUCT_METRICS)
@pytest.mark.parametrize("width", [5, 40, 784])
@pytest.mark.parametrize("maker", HARD)
def test_in_fp16(cp, tensor_cores, maker, width, metric):
    check_products(cp, *rows_and_queries(maker, 2, ROWS, width), metric)


@pytest.mark.parametrize("metric", PRODUCT_METRICS)
@pytest.mark.parametrize("maker", HARD)
def test_rounded_to_int8(cp, tensor_cores, monkeypatch, maker, metric):
    monkeypatch.setattr("mgknn.search.gpu.choice.LEAST_ROWS", 1)
    X, Q = rows_and_queries(maker, 2, ROWS, 200)
    assert check_products(cp, X, Q * 1.1, metric)[0].shape.integers


@pytest.mark.parametrize("maker", HARD)
def test_the_units_for_bytes_hold_for_any_values(cp, tensor_cores, monkeypatch, maker):
    monkeypatch.setattr("mgknn.search.gpu.copies.fits_int8", lambda *_: True)
    X, Q = rows_and_queries(maker, 2, ROWS, 200)
    check_products(cp, X, Q * 1.1, "euclidean")


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_8_bit_data_loses_nothing_to_rounding(cp, tensor_cores, dtype):
    X, Q = (array.view(dtype) for array in rows_and_queries(pixels, 2, ROWS, 100))
    assert check_products(cp, X, Q, "euclidean")[1] < 1


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("width", [40, 130])
@pytest.mark.parametrize("maker", [far_blobs, trend])
def test_around_the_centres_of_groups(cp, tensor_cores, monkeypatch, maker, width, metric):
    for module in "choice", "clusters":
        monkeypatch.setattr(f"mgknn.search.gpu.{module}.LEAST_ROWS", 1)
    X, Q = rows_and_queries(maker, 2, ROWS, width)
    if maker is trend:
        X[:, 1::2] = Q[:, 1::2] = 500
        # So few rows fill no tile of a group. The bound must hold for mixed tiles too.
        monkeypatch.setattr("mgknn.search.gpu.groups._left_over", lambda keys, _: keys > np.inf)
    screen, Q, lower, upper = intervals(cp, X, Q, Metric(metric))
    scale, order = screen.space.frame.scale, screen.order.get()
    centres = screen._centres.get()[screen._groups.get()]
    assert len(np.unique(centres, axis=0)) > 1
    for rows, centre in zip(order.reshape(8, -1), centres, strict=True):
        frame = Frame(Metric(metric), centre, scale)
        z, y = (v.astype(np.longdouble) for v in (frame.queries(Q), frame.rows(X[rows])[0]))
        along = (z / scale + centre) @ centre
        offsets = scale**2 * (along - 1) if metric == "cosine" else -(z * z).sum(axis=1) / 2
        true = z @ y.T + offsets[:, None]
        assert ((lower[:, rows] <= true) & (true <= upper[:, rows])).all()


@pytest.mark.parametrize(
    ("name", "p"),
    [
        *((name, 0) for name in ("manhattan", "correlation", "canberra", "braycurtis", "hamming")),
        *(("minkowski", p) for p in (0.25, 0.9, 1.5, 3, 32)),
        *(("weighted", p) for p in (0.5, 1, 2, 3)),
    ],
)
@pytest.mark.parametrize("maker", HARD)
def test_in_float32(cp, maker, name, p):
    X, Q = rows_and_queries(maker, 2, ROWS, 40)
    weights = 10.0 ** (np.arange(40) % 5 - 2) * (np.arange(40) > 2)
    metric = (
        Metric.resolve("minkowski", p, {"w": weights})
        if name == "weighted"
        else Metric(name, p * 1.0)
    )
    if name in ("hamming", "canberra", "braycurtis"):
        # These screens leave alone what float32 cannot hold.
        X, Q = (np.where(abs(v) > 1e-9 * abs(X * 1.0).max(), v, 0).astype("f4") for v in (X, Q))
    if name == "correlation":
        Q = Q[np.ptp(Q, axis=1) > 0]  # The others tie with every row.
    screen, Q, lower, upper = intervals(cp, X, Q, metric, lambda rows: rows.direct[-1])
    scale, X = screen.space.frame.scale, X.astype(np.longdouble)
    for query, low, high in zip(Q, lower, upper, strict=True):
        if p:
            sums = (np.abs(X - query) * scale) ** p @ (
                weights if name == "weighted" else np.ones(40)
            )
            true = sums ** (1 / max(p, 1))
        else:
            true = distances_from(query.astype(np.longdouble), X, name)
            true = np.sqrt(2 * true.clip(0)) if name == "correlation" else true
            true *= {"manhattan": scale, "correlation": scale, "hamming": 40}.get(name, 1)
        assert ((low <= -true) & (-true <= high)).all()


@pytest.mark.parametrize("spread", [1, 1e-4, 1e-9])
def test_on_the_sphere(cp, spread):
    X, Q = (0.7 + spread * v.astype(float) for v in rows_and_queries(gaussian, 2, ROWS, 2))
    screen, Q, lower, upper = intervals(cp, X, Q, Metric("haversine"), lambda rows: rows.direct[-1])
    chords = 2 * np.sin(np.array([distances_from(query, X, "haversine") for query in Q]) / 2)
    true = -chords * screen.space.frame.scale
    assert ((lower <= true) & (true <= upper)).all()
