"""Turning y into a payload column, one partition at a time."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from mgknn.arrays import Array, to_host
from mgknn.inputs import columns, lossless, tables
from mgknn.inputs.matrices import check_dense, check_finite
from mgknn.inputs.tensors import from_tensor, is_tensor


def as_targets(y: Any, name: str = "y") -> Array:
    """y as a NumPy array of one or two dimensions with no missing value."""
    if tables.is_table(y):
        y = tables.labels(y, name)
    check_dense(y, name)
    if is_listed := columns.is_listed(y):
        columns.check_unmasked(y, name)
        y = lossless.from_sequence(y)
    y = columns.widened(np.asarray(to_host(from_tensor(y)) if is_tensor(y) else y))
    y = y if y.dtype.isnative else y.astype(y.dtype.newbyteorder("="))
    if y.ndim not in (1, 2) or 0 in y.shape[1:]:
        raise ValueError(
            f"{name} must hold one value, or one row, a sample; its shape is {y.shape}."
        )
    if y.dtype.kind == "c":
        raise ValueError(f"Complex data not supported: {name} has dtype {y.dtype}.")
    if is_listed and y.dtype.kind == "O":
        is_nan = np.vectorize(lambda label: isinstance(label, float) and label != label, [bool])
        columns.check_present(is_nan(_by_output(y)).any(axis=1), name)
    check_finite(y, name)
    return y


def is_column(y: Any) -> bool:
    """Whether y has two dimensions and one output. It computes nothing."""
    shape = np.shape(y[:1]) if isinstance(y, list | tuple) else getattr(y, "shape", None)
    return isinstance(shape, tuple) and shape[1:] == (1,)


def _by_output(y: Array) -> Array:
    return y if y.ndim == 2 else y[:, None]


@dataclass(frozen=True)
class Values:
    """Regression targets. `survey` each partition, `combine` the surveys, then `encode` each."""

    #: The shape and type of one row of the column.
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @staticmethod
    def survey(y: Array, name: str) -> Values:
        for column in _by_output(y).T:
            if columns.holds_lists(column[:1]):
                raise ValueError(f"{name} holds lists. Give each output a column of its own.")
        check_finite(columns.from_numpy(y, name), name)
        return Values(y.shape[1:], np.dtype(np.float32 if y.dtype == np.float32 else np.float64))

    @staticmethod
    def combine(surveys: Sequence[Any]) -> Values:
        return Values(surveys[0].shape, np.result_type(*{survey.dtype for survey in surveys}))

    def encode(self, y: Array) -> Array:
        return np.ascontiguousarray(y, self.dtype)


@dataclass(frozen=True)
class Labels:
    """Class labels of any type, stored as each one's index in its output's sorted classes."""

    classes: list[Array]

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.classes),)

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(np.int32)

    @staticmethod
    def survey(y: Array, name: str) -> Labels:
        classes = [_unique(column, name) for column in _by_output(y).T]
        if any(map(_has_fractions, classes)):
            raise ValueError(
                f"Unknown label type: continuous. {name} has fractional values, but a classifier "
                "needs discrete classes. Use KNeighborsRegressor for such targets."
            )
        return Labels(classes)

    @staticmethod
    def combine(surveys: Sequence[Any]) -> Labels:
        each = lossless.in_one_type([names for survey in surveys for names in survey.classes])
        outputs = len(surveys[0].classes)
        return Labels([_unique(np.concatenate(each[i::outputs]), "y") for i in range(outputs)])

    def encode(self, y: Array) -> Array:
        pairs = zip(self.classes, _by_output(y).T, strict=True)
        return np.column_stack([_positions(*pair) for pair in pairs]).astype(np.int32)


def _positions(classes: Array, labels: Array) -> Array:
    if classes.dtype.kind not in "SU":  # Else any numbers among the labels are to become text.
        classes, labels = lossless.in_one_type([classes, labels])
    return np.searchsorted(classes, labels)


def _has_fractions(classes: Array) -> bool:
    if classes.dtype.kind == "O":
        return any(isinstance(label, Real) and label % 1 != 0 for label in classes)
    return classes.dtype.kind == "f" and bool((classes != np.round(classes)).any())


def _unique(labels: Array, name: str) -> Array:
    if columns.holds_lists(labels[:1]) and not isinstance(labels[0], tuple):
        raise ValueError(
            f"Unknown label type: {name} holds lists. Give each output a column of its own."
        )
    try:
        classes = np.unique(labels)
        if not any(map(_is_missing, classes)):
            return classes
    except TypeError:
        pass
    missing = [row for row, label in enumerate(labels) if _is_missing(label)]
    cause = f"missing labels, first at row {missing[0]}" if missing else "labels of mixed types"
    raise ValueError(f"Unknown label type: {name} has {cause}.")


def _is_missing(label: Any) -> bool:
    """None, NaN and NaT, and pandas's NA, which has no truth value."""
    try:
        return label is None or bool(label != label)
    except TypeError:
        return True


#: A kind of y, and what is known of one y once all of it has been surveyed.
TargetKind = type[Values] | type[Labels]
Targets = Values | Labels
