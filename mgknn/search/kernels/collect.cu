// Radius search, one block a query: copy the head of its sorted list into the flat result.
#include "common.cuh"

KERNEL void collect(const i64* offsets, const int* found, const double* keys, int capacity,
                    double* flat_keys, i64* flat_rows) {
  const i64 list = (i64)blockIdx.x * capacity, first = offsets[blockIdx.x];
  const int count = offsets[blockIdx.x + 1] - first;
  for (int i = threadIdx.x; i < count; i += blockDim.x) {
    flat_keys[first + i] = keys[list + i];
    flat_rows[first + i] = found[list + i];
  }
}
