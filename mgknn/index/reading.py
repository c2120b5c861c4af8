"""Reading an index's rows by their ids or by a filter."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import dask
import numpy as np

from mgknn import arrow
from mgknn.arrays import Array
from mgknn.arrow import ID, POSITION, VECTOR
from mgknn.docstrings import filled
from mgknn.filters.tree import Filter, OneOf
from mgknn.index.searching import SearchingMixin, result_columns
from mgknn.inputs import attributes, bits
from mgknn.inputs.lazy import is_lazy
from mgknn.live.fetching import Fetch
from mgknn.live.selection import Selected, Selection
from mgknn.search.block import Block
from mgknn.search.query_types import Nearest
from mgknn.search.sparse_rows import is_sparse


class ReadingMixin(SearchingMixin):
    @property
    def version(self) -> int:
        """A number that rises with each commit that changes the rows. It is 0 as built or created.

        Writes that are committed together share a number. On a cluster it asks the index's writer.

        Examples
        --------
        >>> import mgknn
        >>> index = mgknn.Index.build([[0], [1]])
        >>> _ = index.upsert([[2]])
        >>> index.version
        1
        """
        return self._read(lambda fixed: fixed._summary.number)

    @filled
    def count(self, where: Any = None) -> int:
        """Count the rows, or those that pass a filter. Deleted rows never count.

        Parameters
        ----------
        {where}

        Returns
        -------
        int

        Raises
        ------
        ValueError
            If the filter is wrong, or the index is closed.
        {cluster error}

        Examples
        --------
        >>> import mgknn
        >>> index = mgknn.Index.build([[0], [1], [5]], attributes={"price": [9, 30, 12]})
        >>> index.count(), index.count([("price", "<", 20)])
        (3, 2)
        """

        def counted(fixed: ReadingMixin) -> int:
            if where is None:
                return fixed._summary.n_rows
            return fixed._selected(Selection(), fixed._filter(where)).count

        return self._read(counted)

    @filled
    def get(self, ids: Any) -> arrow.Table:
        """Read rows by their ids.

        Parameters
        ----------
        ids : list or array
            An index without ids uses its positions.

        Returns
        -------
        pyarrow.Table
            The rows that were found, in the order asked: ``id``, ``position``, ``vector`` and each
            attribute. A sparse index gives each vector as its ``indices`` and ``values``.

        Raises
        ------
        ValueError
            If the ids are not of the index's kind, or it is closed.
        {cluster error}

        See Also
        --------
        search : Find rows by their distance.

        Examples
        --------
        >>> import mgknn
        >>> index = mgknn.Index.build([[0.0], [5.0]], ids=["a", "b"], attributes={"price": [9, 30]})
        >>> index.get(["b", "z"]).to_pylist()
        [{'id': 'b', 'position': 1, 'vector': [5.0], 'price': 30}]
        """
        import pyarrow.compute as pc

        def fetched(fixed: ReadingMixin) -> arrow.Table:
            asked, schema = fixed._asked(ids), fixed._summary.schema
            names = dict.fromkeys([*arrow.RESERVED, *(schema.names if schema else ())])
            table = fixed._select(fixed._by_id(asked), [*names])
            return table.take(pc.index_in(asked, table[ID].combine_chunks()).drop_null())

        return self._read(fetched)

    def _asked(self, ids: Any) -> Any:
        """In the index's type. Until it has had a row, it has none."""
        import pyarrow as pa

        ids = dask.compute(ids)[0] if is_lazy(ids) else ids
        if self._summary.n_positions or self._summary.schema:
            return attributes.lookup_ids(ids, self._summary.schema)
        attributes.as_ids(ids)
        return pa.array([], pa.int64())

    @staticmethod
    def _by_id(ids: Any) -> Filter:
        return OneOf(ID, ids)

    def _selected(self, selection: Selection, where: Filter | None) -> Selected:
        assert self._fixed is not None
        with self._call("mgknn search") as deadline:
            return self._fixed.select(selection, where, deadline)

    def _select(self, where: Any, columns: Sequence[str], limit: int | None = None) -> arrow.Table:
        """Of the rows that pass, by position; or the first `limit` in the order of their ids."""

        def selected(fixed: ReadingMixin) -> arrow.Table:
            found = fixed._selected(Selection(tuple(columns), limit), fixed._filter(where))
            return fixed._as_table(found.block, columns)

        return self._read(selected)

    def _fetch(
        self, queries: Array, k: int, where: Filter | None, columns: Sequence[str]
    ) -> tuple[Array, Array, arrow.Table]:
        """For checked queries: distances, positions with no blanks, and the rows by position."""
        assert self._fixed is not None
        with self._call("mgknn search") as deadline:
            wanted = Fetch(Nearest(k), Selection(tuple(columns)))
            found = self._fixed.fetch(queries, wanted, where, deadline)
        if not np.isfinite(found.neighbors.keys).all():
            raise ValueError("The distances or products overflow float64.")
        distances, positions = result_columns(self._metric.shown, False, found.neighbors)
        return distances, positions, self._as_table(found.selected.block, columns)

    def _as_table(self, block: Block | None, columns: Sequence[str]) -> arrow.Table:
        """A column that the index lacks is null."""
        import pyarrow as pa

        schema = self._summary.schema or pa.schema([])
        if block is None:
            none = pa.table({POSITION: np.empty(0, np.int64)})
            block = Block(self._built.no_rows(), {}, none)
        fields = [schema.field(name) for name in columns if schema.get_field_index(name) >= 0]
        stored = (
            attributes.completed(block.table, pa.schema(fields), len(block)) if fields else None
        )
        known = dict.fromkeys([ID, POSITION], block.table[POSITION])
        known |= zip(stored.column_names, stored.columns, strict=True) if stored is not None else {}
        if VECTOR in columns:
            known[VECTOR] = _vectors(bits.as_given(block.rows, self._metric))
        return pa.table({name: known.get(name, pa.nulls(len(block))) for name in columns})


def _vectors(rows: Array) -> Any:
    import pyarrow as pa

    if not is_sparse(rows):
        return pa.FixedSizeListArray.from_arrays(rows.ravel(), rows.shape[1])
    lists = [pa.LargeListArray.from_arrays(rows.offsets, flat) for flat in rows.arrays[1:]]
    return pa.StructArray.from_arrays(lists, ["indices", "values"])
