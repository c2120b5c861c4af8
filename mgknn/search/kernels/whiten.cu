// Vectors whose Euclidean distances are the mahalanobis ones, a thread a value. Defines: ROW.
#include "common.cuh"

// `whitening` is a centre, followed by the rows of the matrix that multiplies from the right.
KERNEL void whiten(const ROW* values, i64 size, int width, const double* whitening, double* out) {
  const i64 at = (i64)blockIdx.x * blockDim.x + threadIdx.x;
  if (at >= size) return;
  const int column = at % width;
  double sum = 0;
  for (int j = 0; j < width; j++)
    sum = fma((double)values[at - column + j] - whitening[j], whitening[(j + 1) * width + column], sum);
  out[at] = sum;
}
