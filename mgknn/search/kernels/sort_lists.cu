// One block a query: sort its verified list and cut it to k.
#include "lists.cuh"

KERNEL void sort_lists(int k, int* counts, int* found, double* keys, int capacity) {
  const int query = blockIdx.x, count = counts[query];
  if (count > capacity || count < 2) return;
  sort_list(found + (i64)query * capacity, keys + (i64)query * capacity, count);
  if (threadIdx.x == 0) counts[query] = min(count, k);
}
