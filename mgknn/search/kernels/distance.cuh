// The float64 sort key of one (query, row) pair: the distance, or the negated inner product.
// Every answer on the GPU comes from here. The order of operations depends on the width alone,
// which is why partitioning and batching cannot change a bit of it.
// Defines: METRIC, ROW.
#pragma once
#include "common.cuh"

DEVICE int team_size(int width) { return width < 32 ? 1 : 8; }

// Outside this range a sum has overflowed, or may have lost terms to underflow.
DEVICE bool in_range(double sum) { return sum >= 0x1p-450 && sum <= 0x1p450; }

struct Pair {
  const double* query;
  const ROW* row;
  int width;
  Team team;

  // `add(total, query value, row value)` over the columns, then over the lanes.
  template <class Add>
  DEVICE double sum(Add add) const {
    double total = 0;
#pragma unroll 4
    for (int j = team.lane; j < width; j += team.size) total = add(total, query[j], (double)row[j]);
    return team.sum(total);
  }

  template <class Term>
  DEVICE double largest(Term term) const {
    double most = 0;
    for (int j = team.lane; j < width; j += team.size) most = fmax(most, fabs(term(query[j], (double)row[j])));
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
    const double plain = sum([=](double s, double q, double x) { return s + pow(fabs(q - x), p); });
    if (in_range(plain)) return pow(plain, 1 / p);
    const double most = chebyshev();
    if (most == 0 || isinf(most)) return most;
    return most * pow(sum([=](double s, double q, double x) { return s + pow(fabs(q - x) / most, p); }), 1 / p);
  }

  DEVICE double dot() const {
    return sum([](double s, double q, double x) { return fma(q, x, s); });
  }

  DEVICE double cosine() const {
    double qx = dot();
    double qq = sum([](double s, double q, double) { return fma(q, q, s); });
    double xx = sum([](double s, double, double x) { return fma(x, x, s); });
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

  DEVICE double key(double p) const {
    if (METRIC == EUCLIDEAN) return euclidean();
    if (METRIC == SQEUCLIDEAN) return sqeuclidean();
    if (METRIC == COSINE) return cosine();
    if (METRIC == MANHATTAN) return sum([](double s, double q, double x) { return s + fabs(q - x); });
    if (METRIC == CHEBYSHEV) return chebyshev();
    if (METRIC == MINKOWSKI) return minkowski(p);
    // An overflowed product sorts first, so that the caller sees it and refuses the query.
    const double product = dot();
    return isfinite(product) ? -product : -(double)INF;
  }
};
