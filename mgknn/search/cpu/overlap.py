"""What sparse queries share with sparse rows: the sum of their products over the columns that both
have, or for manhattan that of the lesser magnitudes where the signs agree."""

from __future__ import annotations

import functools

import numpy as np
from scipy.sparse import csr_array
from sklearn.utils.sparsefuncs import sparse_matmul_to_dense

from mgknn.arrays import Array
from mgknn.search.sparse.postings import Postings
from mgknn.search.sparse_rows import SparseRows

#: A column is common if one row in so many has it; and the most columns that count as common.
_COMMON, _MOST_COMMON = 12, 2048
#: In terms of a sparse product: one of BLAS's, a stored value in a product of single pairs, and
#: adding one of BLAS's results to a table.
_BLAS_PRICE, _PAIR_PRICE, _ADDING_PRICE = 1 / 32, 16, 3
#: With fewer queries, BLAS takes as long.
_BLAS_BATCH = 32


@functools.cache
def _fuses() -> bool:
    """Whether scikit-learn's product was compiled to round a term only with its sum, as on ARM."""
    left, right = csr_array([[-1, 1 + 2.0**-30]]), csr_array([[1], [1 - 2.0**-30]])
    return bool(sparse_matmul_to_dense(left, right).any())


class Overlap:
    """Its queries are `narrowed`. All but a `rough` table is summed in the columns' order."""

    def __init__(self, rows: SparseRows, metric: str) -> None:
        postings, self._by_product = Postings.of(rows), metric != "manhattan"
        self.narrowed, self._lists = postings.narrowed, postings.lists.to_scipy()
        self._lengths, self._mean = postings.lists.counts, len(rows.values) / len(rows)
        common = np.flatnonzero(self._lengths * _COMMON * self._by_product >= len(rows))
        # In text, a few columns make most of the terms. Dense, they add at most 8 bytes a value.
        most = min(int(2 * self._mean), _MOST_COMMON)
        common = np.sort(common[np.argsort(-self._lengths[common])[:most]])
        common = common if _suits_float32(postings.lists[common].values) else common[:0]
        self._common, self._dense = common, postings.lists[common].astype(np.float32).to_dense()
        self._is_common = np.zeros(len(self._lengths), bool)
        self._is_common[common] = True

    def terms(self, queries: SparseRows) -> Array:
        """How many each query's row of a table has. Those that take no memory count for less."""
        terms = queries.sums(self._lengths[queries.columns]).astype(np.int64)
        return terms // 64 if self._by_product and not _fuses() else terms

    def exact(self, queries: SparseRows) -> Array:
        if self._by_product and not _fuses():
            return sparse_matmul_to_dense(queries.to_scipy(), self._lists)
        met = self._lists[queries.columns]
        terms, counts = met.data, np.diff(met.indptr)
        if self._by_product:
            terms *= queries.values.repeat(counts)
        else:
            if queries.values.min(initial=0) < 0:
                terms *= np.sign(queries.values).repeat(counts)
            np.minimum(terms, np.abs(queries.values).repeat(counts), out=terms)
            np.maximum(terms, 0, out=terms)
        # The terms of one pair are duplicate entries, which SciPy adds in their order.
        parts = terms, met.indices, met.indptr[queries.offsets]
        return csr_array(parts, (len(queries), self._lists.shape[1])).toarray()

    def rough(self, queries: SparseRows) -> Array:
        """The common columns' part of it is summed in float32, by BLAS."""
        common = self._is_common[queries.columns]
        table, some = self.exact(queries.where(~common)), queries.where(common)
        dense = np.zeros((len(queries), len(self._common)), np.float32)
        dense[some.owners, np.searchsorted(self._common, some.columns)] = some.values
        table += dense @ self._dense
        return table

    def repays(self, queries: SparseRows, pairs: int) -> bool:
        """Whether `rough` is quicker, if so many pairs a query then have to be summed again."""
        saved = self._lengths[queries.columns[self._is_common[queries.columns]]].sum()
        product = self._dense.size * _BLAS_PRICE * max(len(queries), _BLAS_BATCH)
        again = pairs * (len(queries.values) + len(queries) * self._mean) * _PAIR_PRICE
        adding = len(queries) * self._lists.shape[1] * _ADDING_PRICE
        return bool(saved > product + again + adding) and _suits_float32(queries.values)

    def error(self, queries: SparseRows) -> Array:
        """Of a `rough` table, at most, as a share of the product of the two lengths."""
        return (queries.sums(self._is_common[queries.columns]) + 4) * 2.0**-24


def _suits_float32(values: Array) -> bool:
    """Whether no product of such values, and no sum of those, leaves its range."""
    sizes = np.abs(values)
    return bool(((sizes >= 2.0**-60) & (sizes <= 2.0**50)).all())
