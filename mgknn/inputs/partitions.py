"""Dask collections as partitions of rows, which are measured rather than taken on trust."""

from __future__ import annotations

import uuid
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import dask
import numpy as np

from mgknn.arrays import Array, to_host
from mgknn.inputs import tables
from mgknn.inputs.dataset import TARGET, Description, check_same_length
from mgknn.inputs.lazy import checked_columns, delayed_partitions, header
from mgknn.inputs.lazy import is_lazy as is_lazy
from mgknn.inputs.matrices import as_matrix, check_has_rows, stored_type
from mgknn.inputs.targets import TargetKind, Targets, as_targets
from mgknn.search.block import Block


@dataclass(frozen=True)
class Survey:
    """What one partition held."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    checksum: int
    targets: Targets | None = None

    @property
    def fingerprint(self) -> str:
        return f"{self.shape} {self.dtype} {self.checksum}"


class Partition:
    def __init__(self, values: Array, survey: Survey) -> None:
        self.values, self.survey = values, survey

    def __sizeof__(self) -> int:
        """Lets Dask's scheduler and its spilling see the values."""
        return int(self.values.nbytes)


def _checksum(values: Array) -> int:
    if values.dtype.kind in "OT":
        return zlib.crc32(repr(values.tolist()).encode())
    return zlib.crc32(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)


def _check_partition(values: Any, number: int, kind: TargetKind | None, names: Any) -> Partition:
    """A task: check one partition of X, or of y if its `kind` is given."""
    targets = None
    if kind is None:
        values = to_host(as_matrix(values, f"X (partition {number})"))
    else:
        name = f"y (partition {number})"
        values = as_targets(checked_columns(values, number, names, "y") if names else values, name)
        targets = kind.survey(values, name)
    return Partition(values, Survey(values.shape, values.dtype, _checksum(values), targets))


def checked(X: Any, y: Any, kind: TargetKind | None) -> tuple[list[Any], list[Any]]:
    """Delayed `Partition` objects of X and of y, to be computed together without optimising.

    That way a source that both come from is read once, even if it differs from run to run.
    """

    def each(collection: Any, kind: TargetKind | None) -> list[Any]:
        check = dask.delayed(_check_partition, name="mgknn-check", pure=False)
        blocks = delayed_partitions(collection, "y" if kind else "X")
        names = tables.column_names(header(collection))
        return [check(block, number, kind, names) for number, block in enumerate(blocks)]

    if kind is None:
        return each(X, None), []
    if is_lazy(y):
        return each(X, None), each(y, kind)
    y = as_targets(y)
    partition = Partition(y, Survey(y.shape, y.dtype, 0, kind.survey(y, "y")))
    return each(X, None), [
        dask.delayed(partition, name=f"mgknn-y-{uuid.uuid4().hex}", traverse=False)
    ]


def _filled(surveys: Sequence[Survey], name: str) -> list[Survey]:
    """The partitions that have rows, which must all be as wide."""
    filled = [survey for survey in surveys if survey.shape[0]]
    for number, survey in enumerate(surveys):
        if survey.shape[0] and survey.shape[1:] != filled[0].shape[1:]:
            raise ValueError(
                f"Partition {number} of {name} has shape {survey.shape}, which does not go with "
                f"an earlier partition's {filled[0].shape}."
            )
    return filled


def describe(rows: Sequence[Survey], ys: Sequence[Survey], kind: TargetKind | None) -> Description:
    sizes = tuple(survey.shape[0] for survey in rows)
    check_has_rows((sum(sizes), rows[0].shape[1]), "X")
    filled = _filled(rows, "X")
    dtype = stored_type(np.result_type(*{survey.dtype for survey in filled}), "X")
    targets = None
    if kind is not None:
        check_same_length(sum(sizes), sum(survey.shape[0] for survey in ys))
        targets = kind.combine([survey.targets for survey in _filled(ys, "y")])
    return Description(sizes, filled[0].shape[1], dtype, targets)


def assemble(described: Description, rows: Sequence[Array], ys: Sequence[Array]) -> Block:
    """One block from successive pieces of X and of y."""
    payload = {}
    if described.targets is not None:
        payload[TARGET] = np.concatenate([described.targets.encode(y) for y in ys if len(y)])
    return Block(np.concatenate([x for x in rows if len(x)], dtype=described.dtype), payload)


def gather(
    X: Any, y: Any, kind: TargetKind | None, compute: Callable[[list[Any]], list[Any]]
) -> tuple[Description, Block]:
    """The whole of a lazy input, in this process."""
    xs, ys = compute(list(checked(X, y, kind)))
    described = describe([x.survey for x in xs], [y.survey for y in ys], kind)
    return described, assemble(described, [x.values for x in xs], [y.values for y in ys])


def overlaps(sizes: Sequence[int], start: int, stop: int) -> Iterator[tuple[int, slice]]:
    """The partitions that hold rows `start` to `stop`, and those rows within each."""
    for number, (first, size) in enumerate(zip(accumulate(sizes, initial=0), sizes, strict=False)):
        if max(start, first) < min(stop, first + size):
            yield number, slice(max(start - first, 0), min(stop - first, size))


class InputChanged(Exception):
    """A partition that was lost and computed again no longer matches its survey."""


def cut(partition: Partition, rows: slice, fingerprint: str) -> Array:
    """A task: some rows of a partition."""
    if partition.survey.fingerprint != fingerprint:
        raise InputChanged
    return partition.values[rows]
