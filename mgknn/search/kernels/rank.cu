// One block a query: sort its verified list by (key, row) and cut it to k.
#include "common.cuh"

KERNEL void rank(int k, int* counts, int* found, double* keys, int capacity) {
  const int query = blockIdx.x, count = counts[query];
  if (count > capacity || count < 2) return;
  found += (i64)query * capacity;
  keys += (i64)query * capacity;

  // A bitonic network whose comparators all point one way, so the list needs no padding.
  for (int half = 1; half < count; half *= 2) {
    for (int gap = half; gap; gap /= 2) {
      for (int pair = threadIdx.x;; pair += blockDim.x) {
        const int low = 2 * pair - (pair & (gap - 1));
        if (low >= count) break;
        const int high = low ^ (gap == half ? 2 * gap - 1 : gap);
        if (high >= count) continue;
        const double a = keys[low], b = keys[high];
        const int a_row = found[low], b_row = found[high];
        if (a < b || (a == b && a_row < b_row)) continue;
        keys[low] = b, found[low] = b_row;
        keys[high] = a, found[high] = a_row;
      }
      __syncthreads();
    }
  }
  if (threadIdx.x == 0) counts[query] = min(count, k);
}
