// Merge two lists a query, each sorted by (key, position) and stored side by side in one row.
// A thread finds one entry's place by counting the other list's entries that come before it.
#include "lists.cuh"

// order[query][place] = the column that holds that place's entry.
KERNEL void merge(const double* keys, const i64* positions, i64 n_queries, i64 left, i64 total, i64 k, i64* order) {
  const i64 at = (i64)blockIdx.x * blockDim.x + threadIdx.x;
  if (at >= n_queries * total) return;
  const i64 query = at / total, column = at % total, list = query * total;
  const i64 own = column < left ? column : column - left;
  const i64 other = column < left ? list + left : list, length = column < left ? total - left : left;
  const i64 place = own + entries_before(keys[at], positions[at], keys + other, positions + other, length);
  if (place < k) order[query * k + place] = column;
}
