"""Comparing predicted labels with the true ones."""

from __future__ import annotations

from numbers import Number
from typing import Any

import numpy as np
from sklearn.metrics import accuracy_score

from mgknn.arrays import Array
from mgknn.inputs.targets import Labels


def matches(y: Array, predicted: Array) -> Array:
    """Whether each query's label is right, for each output.

    scikit-learn's own comparison refuses several outputs of many classes, and some types of label.
    """
    if not len(y):
        raise ValueError("X has no rows, so there is nothing to score.")
    y, predicted = y.reshape(len(y), -1), predicted.reshape(len(y), -1)
    if y.shape != predicted.shape:
        raise ValueError(f"y has shape {y.shape}, but the predictions have {predicted.shape}.")
    for classes, ours in zip(Labels.survey(y, "y").classes, predicted.T, strict=True):
        # Among labels held as objects, an outlier's may be of any sort.
        if _sort_of(classes[0]) not in map(_sort_of, ours):
            raise ValueError(
                f"Mix of label input types: y has labels such as {classes[0]!r}, but the fitted "
                f"ones are such as {ours[0]!r}."
            )
    return y == predicted


def _sort_of(label: Any) -> list[bool]:
    return [isinstance(label, sort) for sort in (str, bytes, Number | np.bool_)]


def accuracy(y: Array, predicted: Array, sample_weight: Any) -> Any:
    right = matches(y, predicted).all(axis=1)
    return accuracy_score(np.ones_like(right), right, sample_weight=sample_weight)
