// The sparse rows within each query's bound: one block for each query (x) and range of rows (y).
#include "sparse.cuh"

// All hits are counted in `total`. The first `room` of them are written, in no order.
KERNEL void __launch_bounds__(THREADS)
    sparse_radius(const Vectors* queries, const Vectors* rows, const Postings* postings, const unsigned char* mask,
                  int metric, int length, const double* bounds, i64 room, u64* total, int* pairs, double* keys) {
  const int query = blockIdx.x;
  const double bound = bounds[query];
  const auto take = [&](int row, double key) {
    if (!(key <= bound)) return;
    const i64 place = (i64)atomicAdd(total, 1ull);
    if (place < room) pairs[2 * place] = query, pairs[2 * place + 1] = row, keys[place] = key;
  };
  SparseQuery{*queries, *rows, *postings, metric, query}.scan(length, mask, take, []() {});
}
