"""Dask collections as partitions of rows, which are measured rather than taken on trust."""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, chain
from typing import Any, NamedTuple

import dask
import numpy as np

from mgknn import arrow
from mgknn.arrays import Array, to_host
from mgknn.inputs import attributes, tables
from mgknn.inputs.dataset import TARGET, Description, check_same_length, mean_stored
from mgknn.inputs.lazy import checked_columns, delayed_partitions, header, warn_of_separate_shuffles
from mgknn.inputs.lazy import is_lazy as is_lazy
from mgknn.inputs.matrices import as_matrix, as_type, check_has_rows, stored_type
from mgknn.inputs.targets import TargetKind, Targets, as_targets
from mgknn.search.block import Block
from mgknn.search.sparse_rows import in_form, is_sparse


class Sides(NamedTuple):
    """Something for each of the inputs whose rows are matched by position."""

    X: Any
    y: Any
    ids: Any
    attributes: Any

    def map(self, function: Callable[[Any], Any]) -> Sides:
        """Each side is a list."""
        return Sides(*([*map(function, side)] for side in self))

    def together(self, function: Callable[[list[Any]], Sequence[Any]]) -> Sides:
        """With the Dask objects of all the lists replaced by what one call makes of them."""
        lazy = [*filter(is_lazy, chain(*self))]
        results = iter(function(lazy) if lazy else ())
        return self.map(lambda item: next(results) if is_lazy(item) else item)


@dataclass(frozen=True)
class Wanted:
    """The kind of y, and the types of the index if the rows are written to one."""

    kind: TargetKind | None
    dtype: Any = None
    schema: Any = None
    #: Whether X may hold NaN.
    gaps: bool = False
    #: With `dtype`, whether the index is sparse.
    sparse: bool = False
    #: Whether 64-bit integers keep their type.
    integers: bool = False


@dataclass(frozen=True)
class Survey:
    """What one partition held."""

    shape: tuple[int, ...]
    #: Of ids or attributes, an Arrow schema.
    dtype: Any
    checksum: int
    targets: Targets | None = None
    #: Of sparse rows.
    n_values: int | None = None

    @property
    def fingerprint(self) -> str:
        return f"{self.shape} {self.dtype} {self.checksum}"


class Partition:
    def __init__(self, values: Array | arrow.Table, survey: Survey) -> None:
        self.values, self.survey = values, survey

    def __sizeof__(self) -> int:
        """Lets Dask's scheduler and its spilling see the values."""
        return int(self.values.nbytes)


def _checksum(values: Array | arrow.Table) -> int:
    if is_sparse(values):
        return zlib.crc32(repr([*map(_checksum, values.arrays)]).encode())
    if not isinstance(values, np.ndarray):
        return zlib.crc32(arrow.to_bytes(values))
    if values.dtype.kind in "OT":
        return zlib.crc32(repr(values.tolist()).encode())
    return zlib.crc32(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)


def _checked(values: Any, side: str, name: str, wanted: Wanted) -> Partition:
    """With no checksum."""
    if side in ("ids", "attributes"):
        if side == "ids":
            table = attributes.id_table(values, name)
        else:
            table = attributes.as_attributes(values, name)
        values, _ = attributes.fitted(table, wanted.schema)
        return Partition(values, Survey((len(values),), values.schema, 0))
    if side == "y" and wanted.kind:
        targets = wanted.kind.survey(values := as_targets(values, name), name)
        return Partition(values, Survey(values.shape, values.dtype, 0, targets))
    values = as_matrix(values, name, gaps=wanted.gaps, integers=wanted.integers)
    if wanted.dtype is not None:
        values = as_type(values, wanted.dtype, name, sparse=wanted.sparse)
    n_values = len(values.values) if is_sparse(values) else None
    return Partition(values, Survey(values.shape, values.dtype, 0, n_values=n_values))


def _check_partition(values: Any, number: int, side: str, names: Any, wanted: Wanted) -> Partition:
    """A task."""
    values = checked_columns(values, number, names, side) if names and side != "X" else values
    partition = _checked(values, side, f"{side} (partition {number})", wanted)
    values = to_host(partition.values)
    return Partition(values, replace(partition.survey, checksum=_checksum(values)))


def checked(given: Sides, wanted: Wanted) -> Sides:
    """The `Partition` objects of each side: none if it is absent, and one if it is in memory.

    The others are delayed, to be computed together without optimising. That way a source that
    several come from is read once, even if it differs from run to run.
    """

    def each(side: str, data: Any) -> list[Any]:
        if not {"X": True, "y": wanted.kind}.get(side, data is not None):
            return []
        if side in ("ids", "attributes"):
            warn_of_separate_shuffles(given.X, data, side)
        if not is_lazy(data):
            return [_checked(data, side, side, wanted)]
        # Dask would look into the fields of an argument.
        task = partial(_check_partition, side=side, wanted=wanted)
        check = dask.delayed(task, name="mgknn-check", pure=False)
        blocks, names = delayed_partitions(data, side), tables.column_names(header(data))
        return [check(block, number, names=names) for number, block in enumerate(blocks)]

    return Sides(*map(each, Sides._fields, given))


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


def describe(surveys: Sides, wanted: Wanted) -> Description:
    kind, integers = wanted.kind, wanted.integers
    sizes = tuple(survey.shape[0] for survey in surveys.X)
    check_has_rows((sum(sizes), surveys.X[0].shape[1]), "X")
    filled = _filled(surveys.X, "X")
    dtype = stored_type(np.result_type(*{survey.dtype for survey in filled}), "X", integers)
    targets, schemas = None, []
    if kind is not None:
        check_same_length(sum(sizes), sum(survey.shape[0] for survey in surveys.y))
        targets = kind.combine([survey.targets for survey in _filled(surveys.y, "y")])
    for name, side in ("ids", surveys.ids), ("attributes", surveys.attributes):
        if any(survey.dtype.names for survey in side):
            attributes.check_length(sum(sizes), sum(survey.shape[0] for survey in side), name)
            schemas += [survey.dtype for survey in _filled(side, name)]
    schema = attributes.common_schema(schemas) if schemas else None
    return Description(
        sizes, filled[0].shape[1], dtype, targets, schema=schema, stored=_stored(filled)
    )


def _stored(surveys: Sequence[Survey]) -> int | None:
    """If any partition is sparse, all will be."""
    if all(survey.n_values is None for survey in surveys):
        return None
    counts = (math.prod(s.shape) if s.n_values is None else s.n_values for s in surveys)
    return mean_stored(sum(counts), sum(survey.shape[0] for survey in surveys))


def assemble(described: Description, pieces: Sides) -> Block:
    """One block from successive pieces of each side."""
    parts = [in_form(x, described.sparse) for x in pieces.X if len(x)]
    rows = np.concatenate(parts, dtype=described.dtype)
    return _block_of(rows, described, pieces)


def _block_of(rows: Array, described: Description, pieces: Sides) -> Block:
    payload, table = {}, None
    if described.targets is not None:
        payload[TARGET] = np.concatenate([described.targets.encode(y) for y in pieces.y if len(y)])
    if described.schema is not None:
        table = attributes.united([*pieces.ids, *pieces.attributes], described.schema)
    return Block(rows, payload, table)


def check_unique(ids: Sequence[arrow.Table], schema: Any) -> None:
    """It may be a task."""
    attributes.check_unique(attributes.united(ids, schema)[arrow.ID])


def gather(
    X: Any,
    y: Any,
    kind: TargetKind | None,
    compute: Callable[[list[Any]], list[Any]],
    *,
    ids: Any = None,
    attributes: Any = None,
    dtype: Any = None,
    schema: Any = None,
    sparse: bool = False,
    gaps: bool = False,
    integers: bool = False,
) -> tuple[Description, Block]:
    """The whole of an input that is lazy, or partly so, in this process."""
    wanted = Wanted(kind, dtype, schema, gaps, sparse, integers)
    parts = checked(Sides(X, y, ids, attributes), wanted).together(compute)
    described = describe(parts.map(lambda part: part.survey), wanted)
    pieces = parts.map(lambda part: part.values)
    if pieces.ids:
        check_unique(pieces.ids, described.schema)
    if is_lazy(X):
        return described, assemble(described, pieces)
    return described, _block_of(pieces.X[0], described, pieces)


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
