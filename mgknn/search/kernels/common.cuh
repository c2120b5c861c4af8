// Types and helpers that every kernel shares. No CUDA header is included, so NVRTC alone compiles them.
#pragma once

typedef unsigned int u32;
typedef long long i64;
typedef unsigned long long u64;

// Values of the METRIC define.
#define EUCLIDEAN 0
#define SQEUCLIDEAN 1
#define COSINE 2
#define INNER_PRODUCT 3
#define MANHATTAN 4
#define CHEBYSHEV 5
#define MINKOWSKI 6
#define CORRELATION 7
#define HAMMING 8
#define CANBERRA 9
#define BRAYCURTIS 10
#define HAVERSINE 11
#define NAN_EUCLIDEAN 12
#define MAHALANOBIS 13

#define DEVICE __device__ __forceinline__
#define KERNEL extern "C" __global__
#define INF __int_as_float(0x7F800000)

// A scan reads its last argument, a mask, only if it is compiled with MASKED.
#ifndef MASKED
#define MASKED 0
#endif

DEVICE bool passes(const unsigned char* mask, int row) { return mask[row / 8] >> (row % 8) & 1; }

constexpr int TILE = 128;  // rows in a tile

// A list whose count exceeds its capacity belongs to a query that the screen has given up on.
constexpr int GIVEN_UP = 0x7FFFFFFF;

struct Half {
  unsigned short bits;

  DEVICE operator float() const {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
  }
};

DEVICE Half to_half(float value) {
  Half half;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half.bits) : "f"(value));
  return half;
}

// `size` neighbouring lanes of a warp (a power of two) that work on one vector together.
struct Team {
  int size, lane;
  u32 mask;

  DEVICE explicit Team(int size)
      : size(size),
        lane(threadIdx.x & (size - 1)),
        mask((~0u >> (32 - size)) << (threadIdx.x & 31 & ~(size - 1))) {}

  // Every lane gets the same bits: each step adds the same two numbers on both sides.
  DEVICE double sum(double value) const {
    for (int step = size / 2; step; step /= 2) value += __shfl_xor_sync(mask, value, step);
    return value;
  }

  DEVICE double max(double value) const {
    for (int step = size / 2; step; step /= 2) value = fmax(value, __shfl_xor_sync(mask, value, step));
    return value;
  }
};
