// Convert values to float64. CuPy's own conversion flushes float32 subnormals to zero.
// Defines: ROW.
#include "common.cuh"

KERNEL void widen(const ROW* values, i64 count, double* wide) {
  const i64 at = (i64)blockIdx.x * blockDim.x + threadIdx.x;
  if (at < count) wide[at] = values[at];
}
