// Fit: whether each slot of the sorted rows starts a run, rather than repeating an earlier row
// in the slot before it. Defines: ROW.
#include "common.cuh"

// `crowded` starts at 0, and is set if more than `most` slots in a row have one key.
KERNEL void find_duplicates(const ROW* rows, int n_rows, int width, const int* order, const double* keys, int most,
                            int* starts, int* crowded) {
  const i64 slot = (i64)blockIdx.x * blockDim.x + threadIdx.x;
  if (slot >= n_rows) return;
  const i64 row = order[slot], before = slot ? order[slot - 1] : row;
  bool same = before < row && keys[before] == keys[row];
  for (int j = 0; same && j < width; j++) same = (double)rows[before * width + j] == (double)rows[row * width + j];
  starts[slot] = !same;
  if (slot >= most && keys[order[slot - most]] == keys[row]) *crowded = 1;
}
