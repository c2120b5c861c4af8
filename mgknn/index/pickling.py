"""Pickles: a class by its public name, and a versioned state of builtins and NumPy arrays.

A change to what a state holds takes a new `VERSION`, code that reads the older ones, and a new
folder of fixtures in tests/api/pickles.
"""

from __future__ import annotations

import copyreg
from dataclasses import dataclass
from typing import Any, Self, SupportsIndex

import mgknn
from mgknn.cluster.client.handle import BorrowedShards, RemoteShards
from mgknn.deadline import Deadline
from mgknn.index import old_pickles
from mgknn.index.base import IndexBase
from mgknn.index.local import LocalShards
from mgknn.inputs.dataset import TARGET, Description
from mgknn.inputs.targets import Labels, Targets, Values
from mgknn.search.block import Block
from mgknn.search.metrics import Metric
from mgknn.storage.ids import Ids

VERSION = 1
_VERSION_KEY, _INDEX_KEY = "_mgknn_version", "_mgknn_index"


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
        """A pickle holds the rows, and loads with no cluster."""
        metric, described = self._metric, self._described
        index = {
            **self._rows_to_pickle(),
            "metric": {"name": metric.name, "p": metric.p, "weights": metric.weights},
            "sizes": described.sizes,
            "width": described.width,
            "dtype": described.dtype,
            "targets": _plain_targets(described.targets),
            "columns": self._columns,
            "device": self._device,
            "timeout": self._timeout,
            "lazy": self._lazy,
            "on_gpu": self._on_gpu,
        }
        ours = {*IndexBase.__annotations__, "_memo"}
        users = {name: value for name, value in vars(self).items() if name not in ours}
        return versioned({**users, _INDEX_KEY: index})

    def _rows_to_pickle(self) -> dict[str, Any]:
        shards = self._shards
        if self._closed:
            block = None
        elif isinstance(shards, LocalShards):
            block = shards.on_host()
        elif isinstance(shards, RemoteShards | BorrowedShards) and shards.would_block():
            # Dask's event loop could not fetch the rows meanwhile. Such a pickle is never kept.
            return {"borrowed": shards.lend()}
        else:
            block = shards.rows.read(0, self._described.n_rows, Deadline(self._timeout))
        if block is None:
            return {"rows": None, "y": None}
        return {"rows": block.rows, "y": block.payload.get(TARGET)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = checked(state)
        if _INDEX_KEY in state:
            self._restore(state.pop(_INDEX_KEY))
        elif isinstance(state.get("_shards"), old_pickles.LocalShards):
            self._restore(old_pickles.upgraded(state))
        vars(self).update(state)

    def _restore(self, index: dict[str, Any]) -> None:
        metric, targets = index["metric"], _targets(index["targets"])
        self._metric = Metric(metric["name"], metric["p"], metric["weights"])
        self._described = Description(index["sizes"], index["width"], index["dtype"], targets)
        self._columns, self._lazy, self._on_gpu = index["columns"], index["lazy"], index["on_gpu"]
        self._device, self._timeout = index["device"], index["timeout"]
        if "borrowed" in index:
            self._shards = index["borrowed"]
            return
        self._closed = index["rows"] is None
        payload = {} if index["y"] is None else {TARGET: index["y"]}
        block = None if self._closed else Block(index["rows"], payload)
        self._shards = LocalShards(block, self._metric, self._device)

    def __copy__(self) -> Self:
        twin = type(self).__new__(type(self))
        twin.__setstate__(self.__getstate__())
        return twin


def _plain_targets(targets: Targets | None) -> dict[str, Any] | None:
    if targets is None:
        return None
    if isinstance(targets, Labels):
        return {"kind": "labels", "classes": targets.classes}
    values = {"kind": "values", "shape": targets.shape, "dtype": targets.dtype}
    return {**values, "kind": "ids", "name": targets.name} if isinstance(targets, Ids) else values


def _targets(plain: dict[str, Any] | None) -> Targets | None:
    if plain is None:
        return None
    if plain["kind"] == "labels":
        return Labels(plain["classes"])
    if plain["kind"] == "ids":
        return Ids(plain["shape"], plain["dtype"], plain["name"])
    return Values(plain["shape"], plain["dtype"])
