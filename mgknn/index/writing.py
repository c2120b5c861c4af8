"""Changing an index."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from mgknn import arrow
from mgknn.arrays import Array, on_gpu, to_host
from mgknn.cluster.client import fit
from mgknn.cluster.client.borrowed import BorrowedShards
from mgknn.deadline import Deadline
from mgknn.docstrings import filled
from mgknn.filters.tree import And, Filter
from mgknn.index.building import gathered, prepared
from mgknn.index.local import LocalShards
from mgknn.index.reading import ReadingMixin
from mgknn.inputs import bits
from mgknn.inputs.attributes import table_of
from mgknn.inputs.dataset import Description
from mgknn.inputs.lazy import header, is_lazy
from mgknn.inputs.matrices import NoRows, as_matrix
from mgknn.inputs.sparse import is_sparse_matrix
from mgknn.live import changes, policy
from mgknn.live.writes import Delete, Receipt, Update, Upsert, Write


class WritingMixin(ReadingMixin):
    @filled
    def upsert(self, X: Any, ids: Any = None, attributes: Any = None) -> Array:
        """Add rows, in place of any that have their ids.

        The batch takes effect whole or not at all. Once this returns it is durable, and every
        handle's later calls see it.

        Parameters
        ----------
        {rows}
            They are rounded to the index's float type. An integer type must hold them.
        {ids and attributes}

        Returns
        -------
        int64 ndarray of shape (n_samples,)
            The new rows' positions. A position is never used again.

        Raises
        ------
        {write errors}

        See Also
        --------
        delete : Remove rows.
        get : Read rows by their ids.

        Notes
        -----
        An index that has ids needs them for every row, and one that has rows without ids can only
        be appended to. A row that is replaced loses its old attributes. A write may bring new
        columns or leave some out, but a column keeps its type.

        Examples
        --------
        >>> import mgknn
        >>> index = mgknn.Index.build([[0.0], [5.0]], ids=["a", "b"])
        >>> index.upsert([[1], [9]], ["b", "c"], {"price": [20, 30]})
        array([2, 3])
        >>> index.search([[4]], k=1, return_ids=True)
        (array([[3.]]), array([[2]]), array([['b']], dtype=object))
        """
        self._check_writable()
        self._check_names(X)
        if is_sparse_matrix(header(X)):
            self._metric.check_sparse()
            if X.ndim == 2 and X.shape[1] > 0:  # Before it may be made dense.
                self._check_width(X.shape[1])
        lazy = any(map(is_lazy, (X, ids, attributes)))
        if not lazy and not len(X := as_matrix(X, "X", finite=False, **self._metric.input_options)):
            table_of(ids, attributes, 0)
        try:
            with self._call("mgknn upsert") as deadline:
                receipt = self._upsert(X, {"ids": ids, "attributes": attributes}, deadline)
        except NoRows:
            return np.empty(0, np.int64)
        return np.arange(receipt.first, receipt.first + receipt.n_rows)

    def _upsert(self, X: Any, columns: dict[str, Any], deadline: Deadline) -> Receipt:
        here, lazy = (
            isinstance(self._shards, LocalShards),
            any(map(is_lazy, (X, *columns.values()))),
        )
        X = bits.as_rows(prepared(X, **columns), self._metric)
        columns = {**columns, "dtype": self._built.dtype, "sparse": self._built.sparse}
        if here or not lazy:
            options = self._metric.input_options
            described, block = gathered(X, None, None, deadline, **options, **columns)
            self._check_width(described.width)
            if here or changes.nbytes(block) <= policy.SMALL_BYTES:
                own = to_host(block.rows) if is_lazy(X) or on_gpu(block.rows) else block.rows.copy()
                return self._write(Upsert(replace(block, rows=own)), deadline)
        elif is_lazy(X) and not np.isnan(X.shape[1]):
            self._check_width(X.shape[1])
        return self._stage(X, columns, deadline)

    def _stage(self, X: Any, columns: dict[str, Any], deadline: Deadline) -> Receipt:
        """The rows go to the workers as those of a fit do, and the writer then adopts them."""
        shards: Any = self._shards
        shards = shards.handle(deadline) if isinstance(shards, BorrowedShards) else shards
        schema = self._read(lambda fixed: fixed._summary.schema)
        fitting = fit.Fit(shards.client, self._metric, self._device, shards.spec.replicas, deadline)
        described: Description
        described, staged = fitting.run(X, None, None, schema=schema, **columns)
        try:
            self._check_width(described.width)
            return self._write(staged.adoption(described.schema), deadline)
        finally:
            staged.abandon()

    def _check_width(self, width: int) -> None:
        if width != self._built.width:
            raise ValueError(f"X has {width} features, but the index has {self._built.width}.")

    @filled
    def delete(self, ids: Any = None, *, where: Any = None) -> int:
        """Remove the rows that have these ids, or that pass a filter, or both.

        Once this returns it is durable, and every handle's later calls see it.

        Parameters
        ----------
        ids : list or array, optional
            Those that no row has are no error. An index without ids uses its positions.
        {where}

        Returns
        -------
        int
            How many rows went.

        Raises
        ------
        {write errors}

        See Also
        --------
        upsert : Add or replace rows.
        count : See how many rows a filter would take.

        Examples
        --------
        >>> import mgknn
        >>> index = mgknn.Index.build([[0], [1], [5]], attributes={"stock": [0, 3, 0]})
        >>> index.delete(where=[("stock", "==", 0)])
        2
        >>> index.delete([1, 99])
        1
        """
        self._check_writable()
        if ids is None and (where is None or (isinstance(where, list | tuple) and not where)):
            raise ValueError(
                "Say which rows to delete, with ids or where. To delete them all, pass "
                "where=[('position', '>=', 0)]."
            )

        def chosen(fixed: WritingMixin) -> Filter:
            by_id = None if ids is None else fixed._by_id(fixed._asked(ids))
            tests = [each for each in (by_id, fixed._filter(where)) if each is not None]
            return tests[0] if len(tests) == 1 else And(tuple(tests))

        with self._call("mgknn delete") as deadline:
            return self._write(
                Delete(self._copy(_progress=deadline)._read(chosen)), deadline
            ).n_rows

    def _update(self, where: Filter, change: Callable[[arrow.Table], arrow.Table]) -> int:
        """Give the rows that pass the attributes that `change` makes of their ids and attributes.

        It is one write. The function runs where the writer does. Returns how many rows passed.
        """
        self._check_writable()
        with self._call("mgknn update") as deadline:
            return self._write(Update(where, change), deadline).n_rows

    @filled
    def compact(self) -> None:
        """Merge all the segments into one, and drop the deleted rows.

        No answer, position or `version` changes, and searches and writes go on meanwhile. The index
        merges segments in the background anyway; this leaves it as quick as a new one at once. It
        needs room for a second copy of the rows.

        Raises
        ------
        {write errors}

        Examples
        --------
        >>> import mgknn
        >>> index = mgknn.Index.build([[0], [1], [5]])
        >>> index.delete([1])
        1
        >>> index.compact()
        >>> index.search([[4]], k=2)[1]
        array([[2, 0]])
        """
        self._compact(wholly=True)

    def _compact(self, wholly: bool) -> None:
        """Unless `wholly`, only as far as it would by itself."""
        self._check_writable()
        with self._call("mgknn compact") as deadline:
            self._shards.compact(wholly, self._header(), deadline)

    def _check_writable(self) -> None:
        self._open()
        if self._refusal:
            raise ValueError(self._refusal)

    def _write(self, write: Write, deadline: Deadline) -> Receipt:
        return self._shards.write(write, self._header(), deadline)
