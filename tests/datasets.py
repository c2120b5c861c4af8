"""Data that is hard on a low-precision screen. Each maker returns rows and queries together."""

import numpy as np


def gaussian(rng, n, width):
    return rng.normal(size=(n, width)).astype(np.float32)


def offset(rng, n, width):
    return gaussian(rng, n, width) + np.float32(10.0 ** rng.integers(2, 7))


def fine_float64(rng, n, width):
    """Differences far below what float32 resolves, in two clusters so that no centre helps."""
    return rng.choice([-1.0, 1.0], size=(n, 1)) + 1e-11 * rng.normal(size=(n, width))


def near_ties(rng, n, width):
    """Rows on a sphere to within 1e-9, some at its centre."""
    rows = rng.normal(size=(n, width))
    rows *= (1 + 1e-9 * rng.normal(size=(n, 1))) / np.linalg.norm(rows, axis=1, keepdims=True)
    rows[rng.random(n) < 0.01] = 0
    rows[-3:] = 0
    return rows


def duplicates(rng, n, width):
    return gaussian(rng, 5, width)[rng.integers(5, size=n)]


def half_identical(rng, n, width):
    rows = gaussian(rng, n, width)
    rows[rng.random(n) < 0.5] = rows[0]
    return rows


def outliers(rng, n, width):
    rows = gaussian(rng, n, width)
    rows[[0, n // 2, -1]] *= (10.0 ** rng.integers(3, 30, size=(3, 1))).astype(np.float32)
    return rows


def column_scales(rng, n, width):
    return rng.normal(size=(n, width)) * 10.0 ** rng.integers(-6, 7, size=width)


def row_scales(rng, n, width):
    return rng.normal(size=(n, width)) * 10.0 ** rng.uniform(-30, 30, size=(n, 1))


def far_blobs(rng, n, width):
    centres = gaussian(rng, 4, width) * np.float32(10.0 ** rng.integers(2, 5))
    return centres[rng.integers(4, size=n)] + gaussian(rng, n, width)


def trend(rng, n, width):
    return gaussian(rng, n, width) + np.arange(n, dtype=np.float32)[:, None]


def small_integers(rng, n, width):
    return rng.integers(-1, 2, size=(n, width)).astype(np.int8)


def pixels(rng, n, width):
    return rng.integers(0, 256, size=(n, width)).astype(np.uint8)


def same_sign_rounding(rng, n, width):
    """Values just short of halfway between two fp16 numbers, so that rounding errors add up."""
    steps = rng.integers(0, 4, size=(n, width)) + rng.choice([0.499, 0.501], size=(n, 1))
    return rng.choice([-1.0, 0.0, 1.0], size=(n, 1)) * (1 + steps * 2.0**-10)


HARD = [
    gaussian,
    offset,
    fine_float64,
    near_ties,
    duplicates,
    half_identical,
    outliers,
    column_scales,
    row_scales,
    far_blobs,
    trend,
    small_integers,
    pixels,
    same_sign_rounding,
]


def rows_and_queries(maker, seed, n, width, n_queries=12):
    """The queries are the last rows made, and a few of the indexed rows themselves."""
    data = maker(np.random.default_rng(seed), n + n_queries, width)
    return data[:n], np.concatenate([data[n:], data[: n : max(1, n // 3)]])


SPARSE_KINDS = ["text", "counts", "flags", "signed", "offset"]


def sparse_rows(kind, n_rows, n_queries, width=90):
    """Rows and queries that are mostly zeros, as dense arrays.

    A few columns are common. Some vectors are empty, equal or nearly so, or share no column.
    """
    rng, shape = np.random.default_rng(0), (n_rows + n_queries, width)
    stored = rng.random(shape) < 0.9 / (1 + np.arange(width)) ** 0.8
    every = stored * (rng.normal(size=shape) if kind == "signed" else rng.integers(1, 4, shape))
    every[3::41], every[:, -1], every[-3:-2] = 0, 0, 0
    every[-4:-3] = np.arange(width) == width - 1
    every[7::13], every[-1] = every[5], every[5]
    if kind == "text":
        every = (every / np.linalg.norm(every, axis=1, keepdims=True).clip(1)).astype(np.float32)
    elif kind == "signed":
        every[8::29] = every[5] * (1 + 1e-9 * rng.normal(size=every[8::29].shape))
    elif kind == "offset":
        every = every / 3
        every[:, 40] = 1e7
    else:
        every = every.astype(bool if kind == "flags" else np.int16)
    return every[:n_rows], every[n_rows:]
