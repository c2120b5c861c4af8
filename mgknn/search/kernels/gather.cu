// Copy a column's entry, of `size` bytes, for each position that lies in its block of rows; or,
// with `back`, copy the other way.
#include "common.cuh"

KERNEL void gather(const i64* positions, i64 count, i64 start, int n_rows, char* column, i64 size, char* out, int back) {
  const i64 at = (i64)blockIdx.x * blockDim.x + threadIdx.x;
  if (at >= count * size) return;
  const i64 row = positions[at / size] - start;
  if (row < 0 || row >= n_rows) return;
  if (back) column[row * size + at % size] = out[at];
  else out[at] = column[row * size + at % size];
}
