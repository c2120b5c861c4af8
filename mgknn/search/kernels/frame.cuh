// The screens' coordinates: a vector is normalised (cosine only), centred and scaled.
// mgknn/search/frame.py is the same map on the CPU. Defines: METRIC.
#pragma once
#include "common.cuh"

constexpr int FRAME_TEAM = 8;

DEVICE bool moderate(double norm) { return norm >= 0x1p-300 && norm <= 0x1p300; }

// 1 / |v|; 0 for a zero vector; NaN where the norm is too extreme to screen.
template <class T>
DEVICE double inverse_norm(const T* v, int width, const Team& team) {
  double sum = 0, most = 0;
  for (int j = team.lane; j < width; j += team.size) {
    const double x = v[j];
    sum = fma(x, x, sum);
    most = fmax(most, fabs(x));
  }
  const double norm = sqrt(team.sum(sum));
  if (team.max(most) == 0) return 0;
  return moderate(norm) ? 1 / norm : (double)(INF - INF);
}

// A row's column before scaling. `inverse` is its inverse norm, and matters to cosine alone.
DEVICE double centred(double x, double inverse, double centre) {
  return (METRIC == COSINE ? x * inverse : x) - centre;
}

// Float32s on either side of `value`, with room for the float64 rounding that went into it.
DEVICE float above(double value) { return __double2float_ru(value * (1 + 0x1p-30)); }
DEVICE float below(double value) { return __double2float_rd(value * (1 - 0x1p-30)); }

// At fit a block takes a tile, and a team a row. The largest of one value a row, in every thread.
DEVICE float tile_max(float value) {
  __shared__ float values[TILE];
  __syncthreads();
  if (threadIdx.x % FRAME_TEAM == 0) values[threadIdx.x / FRAME_TEAM] = value;
  __syncthreads();
  for (int i = threadIdx.x % 32; i < TILE; i += 32) value = fmaxf(value, values[i]);
  return Team(32).max(value);
}

// A query in the frame, where its norm has to be small enough for float32 scores.
template <class Value>
struct QueryOf {
  const Value* values;
  const double* centre;
  double scale, inverse, norm;

  DEVICE QueryOf(const Value* values, const double* centre, double scale, int width, const Team& team)
      : values(values), centre(centre), scale(scale), inverse(1) {
    if (METRIC == COSINE || METRIC == INNER_PRODUCT) inverse = inverse_norm(values, width, team);
    double sum = 0;
#pragma unroll 8
    for (int j = team.lane; j < width; j += team.size) sum = fma((*this)[j], (*this)[j], sum);
    norm = sqrt(team.sum(sum));
  }

  // Inner products rank alike for any positive multiple of the query, but not for a shifted one.
  DEVICE double operator[](int j) const {
    const double value = values[j];
    return METRIC == INNER_PRODUCT ? value * inverse : centred(value, inverse, centre[j]) * scale;
  }

  // The part of the bound that is the same for every row: a polynomial in the norm.
  DEVICE double slack(const double* coefficients) const {
    return coefficients[0] + norm * (coefficients[1] + norm * coefficients[2]);
  }

  // False for NaN too.
  DEVICE bool screenable(double slack) const { return norm <= 0x1p60 && slack <= 0x1p100; }
};
typedef QueryOf<double> Query;
