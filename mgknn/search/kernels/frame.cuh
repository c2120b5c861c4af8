// The screens' coordinates: a vector is normalised (cosine only), centred and scaled.
// mgknn/search/frame.py is the same map on the CPU.
// Defines: METRIC, and MAP, by which another metric becomes that one (see gpu/spaces.py).
#pragma once
#include "common.cuh"

// Values of MAP. With WEIGHTS, a centre is followed by a factor for each column.
#define PLAIN 0
#define WEIGHTS 1
#define DEVIATIONS 2
#define SPHERE 3

constexpr int FRAME_TEAM = 8;

DEVICE bool moderate(double norm) { return norm >= 0x1p-300 && norm <= 0x1p300; }

DEVICE const double* centre_of(int group, const double* centres, int width) {
  return centres + group * width * (MAP == WEIGHTS ? 2 : 1);
}

// Takes a vector's values to those of its unit vector, after taking off their mean for DEVIATIONS.
struct Direction {
  // The inverse norm is 0 for a zero vector, and NaN where the norm is too extreme to screen.
  double inverse = 1, first = 0, mean = 0;

  static constexpr int STORED = MAP == DEVIATIONS ? 3 : 1;

  template <class T>
  static DEVICE Direction of(const T* v, int width, const Team& team) {
    Direction direction;
    if (MAP == DEVIATIONS) {
      // In the verify step's order, so that the deviations have its bits.
      const Team adding(team_size(width));
      double total = 0;
      direction.first = v[0];
      for (int j = adding.lane; j < width; j += adding.size) total += (double)v[j] - direction.first;
      direction.mean = adding.sum(total) / width;
    }
    double sum = 0, most = 0;
#pragma unroll 8
    for (int j = team.lane; j < width; j += team.size) {
      const double x = direction(v[j]);
      sum = fma(x, x, sum);
      most = fmax(most, fabs(x));
    }
    const double norm = sqrt(team.sum(sum));
    direction.inverse = team.max(most) == 0 ? 0 : moderate(norm) ? 1 / norm : (double)(INF - INF);
    return direction;
  }

  static DEVICE Direction load(const double* stored, i64 row) {
    if (METRIC != COSINE) return {};
    return MAP == DEVIATIONS ? Direction{stored[3 * row], stored[3 * row + 1], stored[3 * row + 2]} : Direction{stored[row]};
  }

  DEVICE void store(double* stored, i64 row) const {
    stored[STORED * row] = inverse;
    if (MAP == DEVIATIONS) stored[3 * row + 1] = first, stored[3 * row + 2] = mean;
  }

  DEVICE double operator()(double x) const { return (MAP == DEVIATIONS ? x - first - mean : x) * inverse; }
};

// Column j of a vector, before scaling.
DEVICE double centred(double x, const Direction& direction, const double* centre, int j, int width) {
  const double y = (METRIC == COSINE ? direction(x) : x) - centre[j];
  return MAP == WEIGHTS ? y * centre[width + j] : y;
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

// A row in the frame.
template <class Value>
struct RowOf {
  const Value* values;
  Direction direction;
  const double* centre;
  double scale;
  int width;

  DEVICE double operator()(int j) const { return centred(values[j], direction, centre, j, width) * scale; }

  DEVICE void measure(double& norm, double& bias, const Team& team) const {
    double square = 0, along = 0;
#pragma unroll 4
    for (int j = team.lane; j < width; j += team.size) {
      const double y = (*this)(j);
      square = fma(y, y, square);
      if (METRIC == COSINE) along = fma(y, centre[j], along);
    }
    square = team.sum(square);
    norm = isnan(square) ? (double)INF : sqrt(square);
    bias = METRIC == COSINE ? -team.sum(along) * scale : METRIC == INNER_PRODUCT ? 0 : square / 2;
  }
};

// A query in the frame, where its norm has to be small enough for float32 scores.
template <class Value>
struct QueryOf {
  const Value* values;
  Direction direction;
  const double* centre;
  double scale, norm;
  int width;

  DEVICE QueryOf(const Value* values, const double* centre, double scale, int width, const Team& team)
      : values(values), scale(scale), width(width) {
    if (METRIC == COSINE || METRIC == INNER_PRODUCT) direction = Direction::of(values, width, team);
    centre_on(centre, team);
  }

  DEVICE void centre_on(const double* point, const Team& team) {
    centre = point;
    double sum = 0;
#pragma unroll 8
    for (int j = team.lane; j < width; j += team.size) sum = fma((*this)(j), (*this)(j), sum);
    norm = sqrt(team.sum(sum));
  }

  // Inner products rank alike for any positive multiple of the query, but not for a shifted one.
  DEVICE double operator()(int j) const {
    return METRIC == INNER_PRODUCT ? direction(values[j]) : centred(values[j], direction, centre, j, width) * scale;
  }

  // The product of its direction with the centre, and the sum of the sizes of that product's terms.
  DEVICE void along_centre(double& along, double& spread, const Team& team) const {
    along = spread = 0;
    if (METRIC != COSINE && METRIC != INNER_PRODUCT) return;
#pragma unroll 8
    for (int j = team.lane; j < width; j += team.size) {
      const double term = direction(values[j]) * centre[j];
      along += term;
      spread += fabs(term);
    }
    along = team.sum(along);
    spread = team.sum(spread);
  }

  // The part of the bound that is the same for every row: a polynomial in the norm.
  DEVICE double slack(const double* coefficients) const {
    return coefficients[0] + norm * (coefficients[1] + norm * coefficients[2]);
  }

  // What its list starts with. A search for the `nearest` rows needs no screen if they all tie.
  // NaN fails both comparisons.
  DEVICE int first_count(double slack, bool nearest) const {
    return !(norm <= 0x1p60 && slack <= 0x1p100) ? GIVEN_UP : nearest && direction.inverse == 0 ? TIED : 0;
  }
};
typedef QueryOf<double> Query;

// The float32 screen of some metrics needs every value's size to be 0, or at least 2^-100 once it
// is scaled; or, for HAMMING, to be a float32. The least size that counts, or 0 if there is no hope.
template <class Value>
DEVICE double least_size(const Value* values, int width, const Team& team) {
  double least = (double)INF;
  for (int j = team.lane; j < width; j += team.size) {
    const double x = values[j];
    if (METRIC == HAMMING ? (float)x != x : x != 0) least = METRIC == HAMMING ? 0 : fmin(least, fabs(x));
  }
  return -team.max(-least);
}
