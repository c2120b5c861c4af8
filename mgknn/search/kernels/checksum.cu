// A checksum of each of a buffer's equal parts, in which every byte counts by its place.
#include "common.cuh"

KERNEL void checksum(const unsigned char* bytes, i64 length, u64* sums) {
  const unsigned char* part = bytes + blockIdx.y * length;
  u64 sum = 0;
  for (i64 i = (i64)blockIdx.x * blockDim.x + threadIdx.x; i < length; i += (i64)gridDim.x * blockDim.x)
    sum += (part[i] + 1ull) * (2 * i + 1) * 0x9E3779B97F4A7C15ull;
  for (int step = 16; step; step /= 2) sum += __shfl_xor_sync(~0u, sum, step);
  if (threadIdx.x % 32 == 0) atomicAdd(sums + blockIdx.y, sum);
}
