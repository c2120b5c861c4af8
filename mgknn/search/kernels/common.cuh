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
#define JACCARD 14
#define DICE 15
#define ROGERSTANIMOTO 16
#define RUSSELLRAO 17
#define SOKALSNEATH 18
#define YULE 19

#define DEVICE __device__ __forceinline__
#define KERNEL extern "C" __global__
#define INF __int_as_float(0x7F800000)

// A scan reads its last argument, a mask, only if it is compiled with MASKED.
#ifndef MASKED
#define MASKED 0
#endif

// Whether the rows and queries are packed bits, eight in each value.
#ifndef PACKED
#define PACKED 0
#endif

DEVICE bool passes(const unsigned char* mask, int row) { return mask[row / 8] >> (row % 8) & 1; }

constexpr int TILE = 128;  // rows in a tile

// A count above its list's capacity says why the screen has no answer: a threshold was guessed too
// high, all rows tie, or too many cannot be told apart. gpu/lists.py has the same numbers.
constexpr int MISSED = 0x7FFFFFFD, TIED = 0x7FFFFFFE, GIVEN_UP = 0x7FFFFFFF;

// Within one unit in the last place.
DEVICE float reciprocal(float value) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(value));
  return result;
}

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

// The lanes that sum one pair's terms in the verify step.
DEVICE int team_size(int width) { return width < 32 ? 1 : 8; }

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
