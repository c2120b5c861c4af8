"""Putting labels into one array without changing any.

NumPy's own choice of a type would: float64 for 2**63 + 1 beside 7. Only numbers beside text in
one output cannot be sorted as they are. They become text, as in scikit-learn, if no two then merge.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from mgknn.arrays import Array


def _objects(array: Array) -> Array:
    """``astype`` would turn a time in nanoseconds into an integer."""
    if array.dtype.kind in "Mm":
        return np.fromiter(array.flat, object, array.size).reshape(array.shape)
    return array.astype(object)


def _narrowed(objects: Array) -> Array:
    """Objects cannot go to a GPU, so integers get a type if one holds them all."""
    if objects.size and all(type(label) is int for label in objects.flat):
        least, most = objects.min(), objects.max()
        for dtype in np.int64, np.uint64:
            if np.iinfo(dtype).min <= least and most <= np.iinfo(dtype).max:
                return objects.astype(dtype)
    return objects


def is_rounded(floats: Array) -> bool:
    """Whether it is so large that an integer may have been."""
    return floats.dtype.kind == "f" and bool((np.abs(floats) >= np.float64(2**53)).any())


def _is_of_one_kind(labels: Array) -> bool:
    kinds = str, bytes, int | np.bool_
    return any(all(isinstance(label, kind) for label in labels) for kind in kinds)


def _stay_apart(labels: Array, texts: Array) -> bool:
    """Whether equal texts stand for equal labels. NaN is equal to nothing."""
    _, first, which = np.unique(texts, return_index=True, return_inverse=True)
    return bool((labels[first][which] == labels).all())


def from_sequence(labels: Any) -> Array:
    """A list, or a list of lists."""
    array = np.asarray(labels)
    if not array.size or not (array.dtype.kind in "SU" or is_rounded(array)):
        return array
    objects = np.array(labels, object)
    for place, label in enumerate(objects.flat):
        if isinstance(label, np.number):  # It would be compared as a float.
            objects.flat[place] = label.item()
    if (array.astype(object) == objects).all():
        return array
    outputs, texts = (each.reshape(len(array), -1).T for each in (objects, array))
    needs_text = array.dtype.kind in "SU" and not all(map(_is_of_one_kind, outputs))
    return array if needs_text and all(map(_stay_apart, outputs, texts)) else _narrowed(objects)


def in_one_type(arrays: Sequence[Array]) -> list[Array]:
    if len(types := {array.dtype for array in arrays}) == 1:
        return list(arrays)
    kinds = {dtype.kind for dtype in types}
    if len(kinds) == 1 or kinds <= set("biuf"):
        common = [array.astype(np.result_type(*types)) for array in arrays]
        pairs = zip(arrays, common, strict=True)
        if not any(_has_changed(*pair) for pair in pairs):
            return common
    objects = _narrowed(np.concatenate([_objects(array).ravel() for array in arrays]))
    if len(kinds) > 1 and kinds & set("SU") and kinds <= set("biufSU"):
        texts = [array.astype(np.result_type(*types)) for array in arrays]
        if _stay_apart(objects, np.concatenate(texts, axis=None)):
            return texts
    parts = np.split(objects, np.cumsum([array.size for array in arrays[:-1]]))
    return [part.reshape(array.shape) for part, array in zip(parts, arrays, strict=True)]


def _has_changed(array: Array, converted: Array) -> bool:
    if array.dtype.kind in "Mm":  # A finer unit has a shorter range.
        return not np.array_equal(converted.astype(array.dtype), array, equal_nan=True)
    return array.dtype.kind in "iu" and is_rounded(converted)
