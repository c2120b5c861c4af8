// Copy a payload column's entry, of `size` bytes, for each position that lies in its block of rows.
#include "common.cuh"

KERNEL void gather(const i64* positions, i64 count, i64 start, int n_rows, const char* column, i64 size, char* out) {
  const i64 at = (i64)blockIdx.x * blockDim.x + threadIdx.x;
  if (at >= count * size) return;
  const i64 row = positions[at / size] - start;
  if (row >= 0 && row < n_rows) out[at] = column[row * size + at % size];
}
