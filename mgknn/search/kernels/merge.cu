// Merge two lists a query, each sorted by (key, position) and stored side by side in one row.
// A thread finds one entry's place by counting the other list's entries that come before it.
#include "common.cuh"

// order[query][place] = the column that holds that place's entry.
KERNEL void merge(const double* keys, const i64* positions, i64 n_queries, i64 left, i64 total, i64 k, i64* order) {
  const i64 at = (i64)blockIdx.x * blockDim.x + threadIdx.x;
  if (at >= n_queries * total) return;
  const i64 query = at / total, column = at % total, list = query * total;
  const double key = keys[at];
  const i64 position = positions[at];
  i64 low = column < left ? left : 0, high = column < left ? total : left;
  while (low < high) {
    const i64 middle = (low + high) / 2;
    const double other = keys[list + middle];
    if (other < key || (other == key && positions[list + middle] < position)) low = middle + 1;
    else high = middle;
  }
  const i64 place = column + low - left;
  if (place < k) order[query * k + place] = column;
}
