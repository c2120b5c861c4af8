// How the float32 screen sums over the columns, and what interval a sum gives.
// Costs are smaller for nearer rows. docs/bound.md derives the errors. Defines: METRIC.
#pragma once
#include "booleans.cuh"

constexpr bool SQUARED = METRIC == EUCLIDEAN || METRIC == SQEUCLIDEAN || METRIC == COSINE;
// It makes 0 / 0 zero, and is lost beside any other value that is screened.
constexpr float TINY = 0x1p-126f;

DEVICE float logarithm(float value) {
  float result;
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(value));
  return result;
}

// cost + gap^p, with the power clipped to 2^±96 and within 0.35%. Both an exact power and the
// hardware's quick one would keep its few special-function units busy for twice as long.
DEVICE float add_power(float cost, float gap, float p) {
  // The exponent plus 127, in fixed point. Shifted, these are the bits of -2^whole (1 + fraction).
  const u32 bits = __float_as_uint(fmaf(__saturatef(fmaf(logarithm(gap), p * (1.0f / 192), 0.5f)), 192, 287)) << 8;
  const float m = __uint_as_float((bits & 0x7FFFFF) | 0x3F800000);
  return fmaf(__uint_as_float(bits), fmaf(fmaf(-0.2337f, m, 0.69421163f), m, -1.45706747f), cost);
}

DEVICE float add(float cost, float q, float x, float p) {
  if (BOOLEAN) return fmaf(q, x, cost);
  if (METRIC == INNER_PRODUCT) return fmaf(-q, x, cost);
  if (METRIC == MANHATTAN || METRIC == BRAYCURTIS) return cost + fabsf(q - x);
  if (METRIC == CHEBYSHEV) return fmaxf(cost, fabsf(q - x));
  if (METRIC == MINKOWSKI) return add_power(cost, fabsf(q - x), p);
  if (METRIC == HAMMING) return cost + (q != x ? 1.0f : 0.0f);
  if (METRIC == CANBERRA) return fmaf(fabsf(q - x), reciprocal(fabsf(q) + TINY + fabsf(x)), cost);
  return fmaf(q - x, q - x, cost);
}

// The largest distance, or negated product, whose interval still reaches the threshold.
DEVICE float reach_for(float threshold, float slack, float relative) {
  if (threshold == INF) return -INF;
  return METRIC == INNER_PRODUCT ? __fsub_ru(slack, threshold) : __fmaf_ru(-threshold, 1 + 2 * relative, slack);
}

DEVICE float cost_at(float reach, float p) {
  if (METRIC == MINKOWSKI && p > 1 && reach > 0) return __double2float_ru(pow((double)reach, (double)p));
  return SQUARED && reach > 0 ? __fmul_ru(reach, reach) : reach;
}

// `row_error` is the part of an inner product's error that grows with the row's norm.
DEVICE float2 interval_for(float cost, float slack, float relative, float row_error, float p) {
  if (METRIC == INNER_PRODUCT)
    return make_float2(-__fadd_ru(cost, __fmaf_ru(2, row_error, slack)), __fsub_ru(slack, cost));
  const float distance = METRIC == MINKOWSKI && p > 1 ? exp2f(logarithm(cost) * reciprocal(p)) : SQUARED ? sqrtf(cost) : cost;
  const bool clipped = METRIC == MINKOWSKI && cost >= 0x1p95f;
  return make_float2(clipped ? -INF : -(distance + slack) * (1 + relative), -(distance - slack) * (1 - relative));
}
