"""What the screens need to know of the rows, measured once at fit."""

from __future__ import annotations

from dataclasses import dataclass

import cupy as cp
import numpy as np

from mgknn.arrays import Array
from mgknn.search.frame import Frame, choose_centre
from mgknn.search.gpu.compiler import row_defines
from mgknn.search.gpu.launch import kernel
from mgknn.search.metrics import Metric
from mgknn.search.monitor import Monitor

#: Lanes that share one vector in the kernels that work in the frame.
TEAM = 8


@dataclass(frozen=True)
class Measures:
    """The frame and its centre on the GPU; then one float64 a row, before scaling."""

    frame: Frame
    centre: Array
    norms: Array
    biases: Array
    #: For cosine only.
    inverse_norms: Array | None


def measure(rows: Array, metric: Metric, monitor: Monitor, integers: bool) -> Measures | None:
    """None if the rows cannot be screened. With `integers`, 8-bit rows are centred into int8."""
    n_rows, width = rows.shape
    if integers and rows.dtype.itemsize == 1:
        centre = np.full(width, 128.0 if rows.dtype.kind == "u" else 0.0)
    else:
        with monitor.slow_step():
            centre = choose_centre(rows, metric)
    on_device = cp.asarray(centre)
    norms, biases = cp.empty(n_rows, np.float64), cp.empty(n_rows, np.float64)
    inverses = cp.empty(n_rows, np.float64) if metric.name == "cosine" else None
    kernel("measure", row_defines(metric, rows.dtype), monitor)(
        -(-n_rows * TEAM // 256), 256, rows, n_rows, width, on_device, norms, biases, inverses
    )
    with monitor.slow_step():
        frame = Frame.around(centre, float(norms.max()), metric)
    return None if frame is None else Measures(frame, on_device, norms, biases, inverses)
