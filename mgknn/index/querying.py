"""An index's public searches."""

from __future__ import annotations

import asyncio
import threading
from typing import Any

from mgknn.docstrings import filled
from mgknn.index.searching import SearchingMixin


class QueryingMixin(SearchingMixin):
    @filled
    def search(
        self,
        X: Any,
        k: int = 10,
        *,
        where: Any = None,
        return_ids: bool = False,
        timeout: float | None = None,
    ) -> tuple[Any, ...]:
        """Find each query's `k` nearest rows.

        Parameters
        ----------
        {queries or none}
        k : int, default=10
            How many neighbours each query gets.
        {search options}

        Returns
        -------
        {nearest}
        ids : array of integers or strings, of shape (n_queries, k)
            Only with `return_ids`. Strings stay on the host. So do integers where the result can
            have blanks, as a masked array.

        Raises
        ------
        {query errors}

        See Also
        --------
        radius_search : Find the rows within a distance.

        Notes
        -----
        For ``inner_product``, `distances` holds the products, largest first.

        With a filter, or once the index has been created or written to, fewer than `k` rows may
        count. The rest of the result is then blank: position -1, an infinite distance (negative for
        ``inner_product``), and an id that is masked or None. With no queries there is a result for
        each position, blank if its row is deleted, and `where` restricts only the neighbours.

        Examples
        --------
        >>> import mgknn
        >>> index = mgknn.Index.build([[0], [1], [5]])
        >>> distances, positions = index.search([[4]], k=2)
        >>> distances, positions
        (array([[1., 3.]]), array([[2, 1]]))

        Only among some rows:

        >>> shop = mgknn.Index.build([[0], [1], [5]], attributes={"price": [9, 30, 25]})
        >>> shop.search([[4]], k=2, where=[("price", "<", 20)])
        (array([[ 4., inf]]), array([[ 0, -1]]))

        Each row's nearest other row:

        >>> index.search(None, k=1)[1].ravel()
        array([1, 0, 1])

        Dask queries give a lazy result, which may be larger than memory.

        >>> import dask.array as da
        >>> distances, positions = index.search(da.full((1000, 1), 4, chunks=500), k=2)
        >>> positions.chunks
        ((500, 500), (2,))
        """

        def searched(fixed: QueryingMixin) -> tuple[Any, ...]:
            count = fixed._checked_k(k, "k", X, where)
            return fixed._neighbors(X, count, fixed._timeout, "Index", where, return_ids)

        return self._with(timeout)._read(searched, self._outlasts(X))

    @filled
    async def asearch(
        self,
        X: Any,
        k: int = 10,
        *,
        where: Any = None,
        return_ids: bool = False,
        timeout: float | None = None,
    ) -> tuple[Any, ...]:
        """As `search`, without holding up the event loop. Cancelling it stops the search.

        Parameters
        ----------
        {queries or none}
        k : int, default=10
            How many neighbours each query gets.
        {search options}

        Returns
        -------
        tuple
            What `search` returns.

        Raises
        ------
        {query errors}

        Examples
        --------
        >>> import asyncio, mgknn
        >>> index = mgknn.Index.build([[0], [1], [5]])
        >>> asyncio.run(index.asearch([[4]], k=1))
        (array([[1.]]), array([[2]]))
        """
        cancelled = threading.Event()
        try:
            search = self._with(timeout, cancelled).search
            return await asyncio.to_thread(search, X, k, where=where, return_ids=return_ids)
        finally:
            cancelled.set()

    @filled
    def radius_search(
        self,
        X: Any,
        radius: Any,
        *,
        where: Any = None,
        return_ids: bool = False,
        timeout: float | None = None,
    ) -> tuple[Any, ...]:
        """Find the rows within `radius` of each query.

        Parameters
        ----------
        {queries or none}
        radius : float, or array of shape (n_queries,)
            Rows at exactly this distance count. For ``inner_product``, the least product. Dask
            queries take only one number.
        {search options}

        Returns
        -------
        {within}
        ids : object array of shape (n_queries,)
            Only with `return_ids`.

        Raises
        ------
        {radius errors}

        See Also
        --------
        search : Find a fixed number of rows.

        Examples
        --------
        >>> import mgknn
        >>> mgknn.Index.build([[0], [1], [5]]).radius_search([[0.75], [3]], 1)[1]
        array([array([1, 0]), array([], dtype=int64)], dtype=object)
        """

        def searched(fixed: QueryingMixin) -> tuple[Any, ...]:
            reach = fixed._checked_radius(radius)
            return fixed._within(X, reach, fixed._timeout, "Index", where, return_ids)

        return self._with(timeout)._read(searched, self._outlasts(X))
