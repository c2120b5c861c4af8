// Fit: a key that sorts rows of packed bits by how many are set. Its fraction is a hash, which
// brings identical rows together and shuffles the others.
#include "common.cuh"

KERNEL void count_bits(const unsigned char* rows, int n_rows, int width, double* keys) {
  const i64 at = (i64)blockIdx.x * blockDim.x + threadIdx.x;
  if (at >= n_rows) return;
  u32 count = 0, hash = 0;
  for (int j = 0; j < width; j++) {
    const u32 byte = rows[at * width + j];
    count += __popc(byte), hash = (hash ^ hash >> 15 ^ byte) * 0x9E3779B1u + 1;
  }
  keys[at] = count + hash * 0x1p-32;
}
