"""Pickles: a class by its public name, and a versioned state of builtins and NumPy arrays.

A change to what a state holds takes a new `VERSION`, code that reads the older ones, and a new
folder of fixtures in tests/api/pickles.
"""

from __future__ import annotations

import copyreg
from dataclasses import dataclass
from typing import Any, Self, SupportsIndex, cast

import numpy as np

import mgknn
from mgknn import arrow
from mgknn.arrays import Array
from mgknn.cluster.client.borrowed import BorrowedShards, borrow
from mgknn.cluster.client.handle import RemoteShards
from mgknn.deadline import Deadline
from mgknn.index import old_pickles
from mgknn.index.base import IndexBase
from mgknn.index.local import LocalShards
from mgknn.index.local_rows import LocalRows
from mgknn.inputs.dataset import TARGET, Description
from mgknn.inputs.targets import Labels, Targets, Values
from mgknn.live import snapshot
from mgknn.search.block import Block
from mgknn.search.functions import Function
from mgknn.search.metrics import Metric
from mgknn.search.sparse_rows import SparseRows, is_sparse
from mgknn.storage import ids
from mgknn.storage.contents import Header

VERSION = 3
_VERSION_KEY, _INDEX_KEY = "_mgknn_version", "_mgknn_index"
_ADVICE = "and takes no writes. Save it, and open that with mgknn.load(path, writable=True)."
_OLD = f"This index comes from a pickle that is older than writes, {_ADVICE}"
_COPY = f"This is a copy of an index whose writes are committed to a folder, {_ADVICE}"


def versioned(state: dict[str, Any]) -> dict[str, Any]:
    return {**state, _VERSION_KEY: VERSION}


def checked(state: dict[str, Any]) -> dict[str, Any]:
    """A copy of `state` without its version, if this mgknn can read it."""
    state = dict(state)
    if (version := state.pop(_VERSION_KEY, 0)) > VERSION:
        raise ValueError(
            f"This pickle has state version {version}, but mgknn {mgknn.__version__} reads only "
            f"up to version {VERSION}. Upgrade mgknn to load it."
        )
    return state


@dataclass(frozen=True)
class _PublicClass:
    """Unpickles as the class ``mgknn.<name>``."""

    name: str

    def __reduce__(self) -> tuple[Any, ...]:
        return mgknn.__getattr__, (self.name,)


class PickledByPublicName:
    """Pickle would name the private module that defines the class. Setting ``__module__`` would
    mend that too, but hide the source from `inspect`. A user's subclass pickles as usual."""

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        kind = type(self)
        public = kind.__module__.startswith("mgknn.") and kind.__name__ in mgknn.__all__
        if not public:
            return super().__reduce_ex__(protocol)
        blank = copyreg._reconstructor  # type: ignore[attr-defined]
        return blank, (_PublicClass(kind.__name__), object, None), self.__getstate__()


class PicklingMixin(PickledByPublicName, IndexBase):
    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds the rows of the present version, and loads with no cluster."""
        shards, metric = self._shards, self._metric
        remote = shards if isinstance(shards, RemoteShards | BorrowedShards) else None
        if self._closed:
            rows = self._rows_and_version(None)
        elif remote and remote.would_block():
            # Dask's event loop could not fetch the rows meanwhile. Such a pickle is never kept.
            rows = {**self._rows_and_version(None), "borrowed": borrow(remote, self._writable)}
        else:
            rows = self._read(lambda fixed: fixed._rows_and_version(fixed._whole()), lasting=True)
        index = {
            **rows,
            "metric": _plain_metric(metric),
            "width": self._built.width,
            "dtype": self._built.dtype,
            "stored": self._described.stored,
            "targets": _plain_targets(self._built.targets),
            "id_name": self._built.id_name,
            "refusal": _COPY if shards.folder and "borrowed" not in rows else self._refusal,
            "columns": self._columns,
            "device": self._device,
            "timeout": self._timeout,
            "lazy": self._lazy,
            "on_gpu": self._on_gpu,
        }
        ours = {*IndexBase.__annotations__, "_memo"}
        users = {name: value for name, value in vars(self).items() if name not in ours}
        return versioned({**users, _INDEX_KEY: index})

    def _whole(self) -> Block:
        """Of the version that this copy stands for."""
        assert self._fixed is not None
        plain, summary, deadline = self._fixed.plain, self._summary, Deadline(self._timeout)
        if not summary.n_rows:
            return Block(self._built.no_rows())
        if plain is None:
            return Block.concatenate(
                [*snapshot.flattened(self._fixed, 0, summary.n_positions, deadline)]
            )
        block: Any = (
            plain.on_host()
            if isinstance(plain, LocalRows)
            else plain.read(0, summary.n_rows, deadline)
        )
        return cast(Block, block)

    def _rows_and_version(self, block: Block | None) -> dict[str, Any]:
        described, summary, table = self._described, self._summary, block and block.table
        schema, rows = described.schema, None if block is None else block.rows
        return {
            "rows": rows.arrays if rows is not None and is_sparse(rows) else rows,
            "y": block.payload.get(TARGET) if block else None,
            "table": _as_array(table) if block else None,
            "schema": None if schema is None else _as_array(schema.empty_table()),
            "sizes": described.sizes,
            "n_positions": described.n_positions,
            "version": summary.number,
            "written": summary.written,
            "changing": self._pads,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = checked(state)
        if _INDEX_KEY in state:
            self._restore(state.pop(_INDEX_KEY))
        elif isinstance(state.get("_shards"), old_pickles.LocalShards):
            self._restore(old_pickles.upgraded(state))
        vars(self).update(state)

    def _restore(self, index: dict[str, Any]) -> None:
        index = index if "version" in index else _from_version_1(index)
        metric, empty = _metric(**index["metric"]), _as_table(index["schema"])
        described = Description(
            index["sizes"],
            index["width"],
            index["dtype"],
            _targets(index["targets"]),
            schema=None if empty is None else empty.schema,
            id_name=index["id_name"],
            n_positions=index["n_positions"],
            stored=index.get("stored"),
        )
        facts = {name: index[name] for name in ("version", "written", "changing", "refusal")}
        header, rows = Header(metric, described, index["lazy"], **facts), index["rows"]
        if described.sparse and rows is not None:
            rows = SparseRows(rows[0], rows[1], rows[2], described.width)
        payload = {} if index["y"] is None else {TARGET: index["y"]}
        block = (
            Block(rows, payload, _as_table(index["table"]))
            if rows is not None and len(rows)
            else None
        )
        shards = index.get("borrowed") or LocalShards(block, metric, index["device"])
        vars(self).update(vars(self._around(shards, header, index["device"], index["timeout"])))
        self._columns, self._on_gpu = index["columns"], index["on_gpu"]
        self._closed = rows is None and "borrowed" not in index

    def __copy__(self) -> Self:
        twin = type(self).__new__(type(self))
        twin.__setstate__(self.__getstate__())
        return twin


def _as_array(table: arrow.Table | None) -> Array | None:
    return None if table is None else np.frombuffer(arrow.to_bytes(table), np.uint8)


def _as_table(data: Array | None) -> arrow.Table | None:
    return None if data is None else arrow.from_bytes(np.array(data))


def _plain_metric(metric: Metric) -> dict[str, Any]:
    plain = {"name": metric.name, "p": metric.p, "weights": metric.weights}
    plain |= {"packed": True, "bits": metric.bits} if metric.packed else {}
    return {**plain, "function": metric.function.given} if metric.function else plain


def _metric(function: Any = None, **fields: Any) -> Metric:
    return Metric(**fields, function=function and Function(*function))


def _plain_targets(targets: Targets | None) -> dict[str, Any] | None:
    if targets is None:
        return None
    if isinstance(targets, Labels):
        return {"kind": "labels", "classes": targets.classes}
    return {"kind": "values", "shape": targets.shape, "dtype": targets.dtype}


def _targets(plain: dict[str, Any] | None) -> Targets | None:
    if plain is None:
        return None
    return (
        Labels(plain["classes"])
        if plain["kind"] == "labels"
        else Values(plain["shape"], plain["dtype"])
    )


def _from_version_1(index: dict[str, Any]) -> dict[str, Any]:
    """It had its ids in place of y, and did not say whether it was an estimator's."""
    added = dict.fromkeys(["table", "schema", "id_name", "n_positions", "written"])
    index = {**index, **added, "version": 0, "changing": False, "refusal": _OLD}
    if (targets := index["targets"]) and targets["kind"] == "ids":
        import pyarrow as pa

        column = (
            index["y"]
            if index["y"] is not None
            else np.empty((0, *targets["shape"]), targets["dtype"])
        )
        table = pa.table({arrow.ID: ids.decoded(column)})
        index |= {"y": None, "targets": None, "id_name": targets["name"]}
        index |= {"table": _as_array(table), "schema": _as_array(table[:0])}
    return index
