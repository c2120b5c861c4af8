"""What an index consists of. `Index` is this and a mixin for each of its jobs."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from numbers import Integral
from typing import Any, Self, TypeVar

from mgknn.errors import CLOSED, OF_ESTIMATOR
from mgknn.index.shards import Shards
from mgknn.inputs.dataset import Description
from mgknn.live.snapshot import Snapshot, Summary
from mgknn.progress import Progress
from mgknn.search.metrics import Metric
from mgknn.storage.contents import Header

T = TypeVar("T")


class IndexBase:
    _shards: Shards
    _metric: Metric
    _device: str
    _timeout: float | None
    _closed: bool = False
    # The fitted input's kind, and its column names.
    _lazy: bool
    _on_gpu: bool
    _columns: list[Any] | None
    # The index as it was built or read; whether it had been created or written to by then; and
    # why it takes no writes, if it does not.
    _built: Description
    _first: Summary
    _changing: bool
    _refusal: str | None
    # On a copy that stands for one version, or for one call.
    _fixed: Snapshot | None = None
    _progress: Progress | None = None
    _cancelled: threading.Event | None = None

    @cached_property
    def _memo(self) -> dict[str, Any]:
        """What has been worked out from all the rows, so that they need not be read again."""
        return {}

    @classmethod
    def _around(cls, shards: Shards, header: Header, device: str, timeout: float | None) -> Self:
        self = cls.__new__(cls)
        self._shards, self._built, self._metric = shards, header.described, header.metric
        self._lazy, self._columns = header.lazy, [*(header.feature_names or ())] or None
        self._device, self._timeout, self._on_gpu = device, timeout, False
        self._first, self._changing = Summary.first(header), header.changing
        self._refusal = OF_ESTIMATOR if header.model else header.refusal
        return self

    @property
    def _summary(self) -> Summary:
        """Of the latest version that this handle has seen. It asks nobody."""
        return self._fixed.summary if self._fixed else self._shards.summary or self._first

    @property
    def _described(self) -> Description:
        summary = self._summary
        return self._built if summary is self._first else summary.applied_to(self._built)

    @property
    def _width(self) -> int:
        """As the user sees it."""
        return self._metric.bits or self._built.width

    @property
    def _writable(self) -> bool:
        return self._refusal is None

    @property
    def _pads(self) -> bool:
        """Whether it may have fewer rows than a search asks for."""
        return self._changing or bool(self._summary.number)

    def _header(self) -> Header:
        given = (name for name in self._columns or () if isinstance(name, str | Integral))
        names = tuple(str(name) if isinstance(name, str) else int(name) for name in given)
        # A column of embeddings does not name their features.
        named, summary = len(names) == self._width, self._summary
        return Header(
            self._metric,
            self._described,
            self._lazy,
            names if named else None,
            version=summary.number,
            written=summary.written,
            changing=self._pads,
            refusal=self._refusal,
        )

    def _open(self) -> Shards:
        if self._closed:
            raise ValueError(CLOSED)
        return self._shards

    def _copy(self, **changes: Any) -> Self:
        """Another handle on the same rows."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), **changes)
        return twin

    def _with(self, timeout: float | None = None, cancelled: threading.Event | None = None) -> Self:
        """A handle whose calls have that timeout, and end once `cancelled` is set."""
        if timeout is None and cancelled is None:
            return self
        timeout = self._timeout if timeout is None else timeout
        return self._copy(_timeout=timeout, _cancelled=cancelled or self._cancelled, _progress=None)

    def _call(self, label: str) -> AbstractContextManager[Progress]:
        """The deadline of a new call, or of the one that this copy stands for."""
        if self._progress is not None:
            return nullcontext(self._progress)
        return Progress(self._timeout, label, self._cancelled)

    def _read(self, function: Callable[[Self], T], lasting: bool = False) -> T:
        """Call `function`, perhaps more than once, on a copy that stands for the present version.

        Only a `lasting` version can be used after the call.
        """
        shards = self._open()
        with self._call("mgknn search") as progress:

            def on(snapshot: Snapshot) -> T:
                return function(self._copy(_fixed=snapshot, _progress=progress))

            return (
                on(self._fixed) if self._fixed else shards.read(on, self._first, progress, lasting)
            )

    @contextmanager
    def _frozen(self) -> Iterator[Self]:
        """A copy that stands for the present version, for any number of calls."""
        yield self._read(lambda fixed: fixed._copy(_progress=None), lasting=True)


def checked_count(value: object, name: str) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} does not take {type(value)} value, enter integer value")
    if int(value) < 1:
        raise ValueError(f"Expected {name} > 0. Got {value}")
    return int(value)
