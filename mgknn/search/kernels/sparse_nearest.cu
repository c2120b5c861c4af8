// The k nearest of a range of sparse rows: one block for each query (x) and range (y).
#include "sparse.cuh"

// Each block has 2k + THREADS places in `found` and `keys`, and writes k in `best` and `best_keys`.
KERNEL void __launch_bounds__(THREADS)
    sparse_nearest(const Vectors* queries, const Vectors* rows, const Postings* postings, const unsigned char* mask,
                   int metric, int length, int k, int* found, double* keys, int* best, double* best_keys) {
  __shared__ int count;
  const i64 block = (i64)blockIdx.x * gridDim.y + blockIdx.y;
  found += block * (2 * k + THREADS), keys += block * (2 * k + THREADS);
  if (threadIdx.x == 0) count = 0;
  __syncthreads();

  // Once k rows are known, a later row has to beat the last of them outright.
  bool full = false;
  double kth = 0;
  const auto take = [&](int row, double key) {
    if (full && !(key < kth)) return;
    const int place = atomicAdd(&count, 1);
    found[place] = row, keys[place] = key;
  };
  const auto shorten = [&]() {
    __syncthreads();
    const int listed = count;
    __syncthreads();
    if (listed < 2 * k) return;
    sort_list(found, keys, listed);
    full = true, kth = keys[k - 1];
    if (threadIdx.x == 0) count = k;
    __syncthreads();
  };
  SparseQuery{*queries, *rows, *postings, metric, (int)blockIdx.x}.scan(length, mask, take, shorten);

  // A place with no row sorts after every row.
  const int listed = count;
  sort_list(found, keys, listed);
  for (int place = threadIdx.x; place < k; place += THREADS) {
    best[block * k + place] = place < listed ? found[place] : 0x7FFFFFFF;
    best_keys[block * k + place] = place < listed ? keys[place] : (double)INF;
  }
}
