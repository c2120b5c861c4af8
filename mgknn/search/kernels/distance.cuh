// The float64 sort key of one (query, row) pair: the distance, or the negated inner product.
// Every answer on the GPU comes from here. The order of operations depends on the width alone,
// which is why partitioning and batching cannot change a bit of it.
// Defines: METRIC, ROW, and perhaps QUERY (the type of the queries).
#pragma once
#include "booleans.cuh"

#ifndef QUERY
#define QUERY double
#endif

// Outside this range a sum has overflowed, or may have lost terms to underflow.
DEVICE bool in_range(double sum) { return sum >= 0x1p-450 && sum <= 0x1p450; }

// The power of two that brings `most` near 1, as far as float64 has one.
DEVICE double shrink(double most) { return scalbn(1.0, -min(ilogb(fmax(most, 0x1p-1000)), 1000)); }

// A copy in each step of an unrolled loop would take seconds to compile.
__device__ __noinline__ double power(double base, double exponent) { return pow(base, exponent); }

struct Pair {
  const QUERY* query;
  const ROW* row;
  int width;
  Team team;

  // `add(total, query value, row value)` over the columns, then over the lanes.
  template <class Add>
  DEVICE double sum(Add add) const {
    double total = 0;
#pragma unroll 8
    for (int j = team.lane; j < width; j += team.size) total = add(total, (double)query[j], (double)row[j]);
    return team.sum(total);
  }

  template <class Term>
  DEVICE double largest(Term term) const {
    double most = 0;
    for (int j = team.lane; j < width; j += team.size) most = fmax(most, fabs(term((double)query[j], (double)row[j])));
    return team.max(most);
  }

  DEVICE double chebyshev() const {
    return largest([](double q, double x) { return q - x; });
  }

  DEVICE double sqeuclidean() const {
    return sum([](double s, double q, double x) { return fma(q - x, q - x, s); });
  }

  DEVICE double euclidean() const {
    const double plain = sqeuclidean();
    if (in_range(plain)) return sqrt(plain);
    const double most = chebyshev();
    if (most == 0 || isinf(most)) return most;
    const int e = ilogb(most);
    return scalbn(sqrt(sum([=](double s, double q, double x) {
      const double d = scalbn(q - x, -e);
      return fma(d, d, s);
    })), e);
  }

  DEVICE double minkowski(double p) const {
    const double plain = sum([=](double s, double q, double x) { return s + power(fabs(q - x), p); });
    if (in_range(plain)) return power(plain, 1 / p);
    const double most = chebyshev();
    if (most == 0 || isinf(most)) return most;
    return most * power(sum([=](double s, double q, double x) { return s + power(fabs(q - x) / most, p); }), 1 / p);
  }

  // Columns of weight zero are left out, however far apart their values are.
  DEVICE double weighted_powers(double p, const double* weights, double unit) const {
    double total = 0;
#pragma unroll 4
    for (int j = team.lane; j < width; j += team.size) {
      double gap = fabs((double)query[j] - (double)row[j]);
      if (unit != 1) gap /= unit;
      if (weights[j] > 0) total += weights[j] * (p == 2 ? gap * gap : p == 1 ? gap : power(gap, p));
    }
    return team.sum(total);
  }

  DEVICE double weighted_minkowski(double p, const double* weights) const {
    const double plain = weighted_powers(p, weights, 1);
    if (in_range(plain)) return power(plain, 1 / p);
    double most = 0;
    for (int j = team.lane; j < width; j += team.size)
      if (weights[j] > 0) most = fmax(most, fabs((double)query[j] - (double)row[j]));
    most = team.max(most);
    if (most == 0 || isinf(most)) return most;
    return most * power(weighted_powers(p, weights, most), 1 / p);
  }

  DEVICE double dot() const {
    return sum([](double s, double q, double x) { return fma(q, x, s); });
  }

  DEVICE double cosine() const {
    double qq = 0, xx = 0;
    double qx = sum([&](double s, double q, double x) { return qq = fma(q, q, qq), xx = fma(x, x, xx), fma(q, x, s); });
    qq = team.sum(qq), xx = team.sum(xx);
    if (!in_range(qq) || !in_range(xx)) {
      const double q_most = largest([](double q, double) { return q; });
      const double x_most = largest([](double, double x) { return x; });
      if (q_most == 0 || x_most == 0) return 1;
      const int e = -ilogb(q_most), f = -ilogb(x_most);
      qx = sum([=](double s, double q, double x) { return fma(scalbn(q, e), scalbn(x, f), s); });
      qq = sum([=](double s, double q, double) { return fma(scalbn(q, e), scalbn(q, e), s); });
      xx = sum([=](double s, double, double x) { return fma(scalbn(x, f), scalbn(x, f), s); });
    }
    return fmin(fmax(1 - qx / sqrt(qq * xx), 0.0), 2.0);
  }

  // Each vector is brought near 1 and loses its first value before its mean, so that a constant
  // one becomes exactly zero.
  DEVICE double correlation() const {
    const double a = shrink(largest([](double q, double) { return q; })), q_first = (double)query[0] * a;
    const double b = shrink(largest([](double, double x) { return x; })), x_first = (double)row[0] * b;
    const double q_mean = sum([=](double s, double q, double) { return s + (q * a - q_first); }) / width;
    const double x_mean = sum([=](double s, double, double x) { return s + (x * b - x_first); }) / width;
    double qx = 0, qq = 0, xx = 0;
    for (int j = team.lane; j < width; j += team.size) {
      const double q = (double)query[j] * a - q_first - q_mean, x = (double)row[j] * b - x_first - x_mean;
      qx = fma(q, x, qx), qq = fma(q, q, qq), xx = fma(x, x, xx);
    }
    qx = team.sum(qx), qq = team.sum(qq), xx = team.sum(xx);
    return qq == 0 || xx == 0 ? 1 : fmin(fmax(1 - qx / sqrt(qq * xx), 0.0), 2.0);
  }

  DEVICE double canberra() const {
    return sum([](double s, double q, double x) {
      if (isinf(fabs(q) + fabs(x))) q /= 2, x /= 2;
      return q == x ? s : s + fabs(q - x) / (fabs(q) + fabs(x));
    });
  }

  DEVICE double braycurtis() const {
    double unit = 1, total = sum([](double s, double q, double x) { return s + (fabs(q) + fabs(x)); });
    if (isinf(total)) {
      unit = 0x1p-64;
      total = sum([=](double s, double q, double x) { return s + (fabs(q * unit) + fabs(x * unit)); });
    }
    return total == 0 ? 0 : sum([=](double s, double q, double x) { return s + fabs(q * unit - x * unit); }) / total;
  }

  DEVICE double haversine() const {
    const double latitude = row[0], longitude = row[1];
    const double north = sin((double)query[0] / 2 - latitude / 2), east = sin((double)query[1] / 2 - longitude / 2);
    return 2 * asin(sqrt(fmin(fmax(north * north + cos((double)query[0]) * cos(latitude) * east * east, 0.0), 1.0)));
  }

  // Over the columns that both have. With none, it is INCOMPARABLE of functions.py, the largest double.
  DEVICE double nan_euclidean() const {
    const double common = sum([](double s, double q, double x) { return isnan(q - x) ? s : s + 1; });
    if (common == 0) return 0x1.fffffffffffffp1023;
    const double unit = shrink(chebyshev());  // fmax passes over NaN
    const double total = sum([=](double s, double q, double x) {
      const double d = (q - x) * unit;
      return isnan(d) ? s : fma(d, d, s);
    });
    return sqrt(total * width / common) / unit;
  }

  // The matrix is symmetric, so neighbouring lanes read neighbouring entries of its rows.
  DEVICE double mahalanobis(const double* matrix) const {
    // A column with no weight must not set the scale.
    const auto gap = [&](int j) { return matrix[(i64)j * width + j] == 0 ? 0.0 : (double)query[j] - (double)row[j]; };
    double most = 0, total = 0;
    for (int j = team.lane; j < width; j += team.size) most = fmax(most, fabs(gap(j)));
    const double unit = shrink(team.max(most));
    for (int j = team.lane; j < width; j += team.size) {
      double image = 0;
      for (int i = 0; i < width; ++i) image = fma(matrix[(i64)i * width + j], gap(i) * unit, image);
      total = fma(image, gap(j) * unit, total);
    }
    total = team.sum(total);
    return isfinite(total) ? sqrt(fmax(total, 0.0)) / unit : (double)INF;
  }

  DEVICE double of_sets() const {
    double in_query = 0, in_row = 0;
    const double both = sum([&](double s, double q, double x) { return in_query += q != 0, in_row += x != 0, s + (q != 0 && x != 0); });
    return boolean_key<double>(both, team.sum(in_query), team.sum(in_row), width);
  }

  // A query's second byte marks the columns that differ from every row's.
  DEVICE double of_bits(double n_bits) const {
    if (METRIC == HAMMING)
      return sum([](double s, int q, int x) { return s + __popc(((q ^ x) & 255) | q >> 8); }) / n_bits;
    int in_query = 0, in_row = 0;
    const double both = sum([&](double s, int q, int x) { return in_query += __popc(q), in_row += __popc(x), s + __popc(q & x); });
    return boolean_key<double>(both, team.sum(in_query), team.sum(in_row), n_bits);
  }

  // For packed rows, `p` is their number of bits.
  // `weights` is null unless a minkowski metric has some. For mahalanobis it is the matrix.
  DEVICE double key(double p, const double* weights) const {
    if (PACKED) return of_bits(p);
    if (BOOLEAN) return of_sets();
    if (METRIC == EUCLIDEAN) return euclidean();
    if (METRIC == SQEUCLIDEAN) return sqeuclidean();
    if (METRIC == COSINE) return cosine();
    if (METRIC == MANHATTAN) return sum([](double s, double q, double x) { return s + fabs(q - x); });
    if (METRIC == CHEBYSHEV) return chebyshev();
    if (METRIC == MINKOWSKI) return weights ? weighted_minkowski(p, weights) : minkowski(p);
    if (METRIC == CORRELATION) return correlation();
    if (METRIC == HAMMING) return sum([](double s, double q, double x) { return s + (q != x); }) / width;
    if (METRIC == CANBERRA) return canberra();
    if (METRIC == BRAYCURTIS) return braycurtis();
    if (METRIC == HAVERSINE) return haversine();
    if (METRIC == NAN_EUCLIDEAN) return nan_euclidean();
    if (METRIC == MAHALANOBIS) return mahalanobis(weights);
    // An overflowed product sorts first, so that the caller sees it and refuses the query.
    const double product = dot();
    return isfinite(product) ? -product : -(double)INF;
  }
};
