// The least score of a row whose key is within a bound: a radius, or a k-th key.
// Frame.least_scores in mgknn/search/frame.py is the same on the CPU; docs/bound.md derives both.
// Defines: METRIC, MAP, QUERY (the type of the queries).
#pragma once
#include "booleans.cuh"
#include "frame.cuh"

// What a screen's scores are, as in gpu/screens.py.
constexpr int PRODUCTS = 0, DISTANCES = 1, GROUPED_PRODUCTS = 2;

// The distance that the screens work with, for a key.
DEVICE double distance_for(double key, int width, double scale, double p) {
  if (METRIC == CANBERRA || METRIC == BRAYCURTIS || BOOLEAN || PACKED) return key;
  if (METRIC == HAMMING) return key * width;
  if (METRIC == MINKOWSKI && p < 1) return pow(key * scale, p);
  if (MAP == SPHERE) return (key < 3.1415926 ? 2 * sin(key / 2) : 2) * scale;
  return (METRIC == COSINE ? sqrt(2 * key) : METRIC == SQEUCLIDEAN ? sqrt(key) : key) * scale;
}

DEVICE float least_score(double bound, const QUERY* values, int width, const double* centre, double scale, double p,
                         double margin, int scores, const Team& team) {
  const double reach = distance_for(bound, width, scale, p) * (1 + margin);
  double least = -reach;
  if (scores == GROUPED_PRODUCTS) {
    least = METRIC == COSINE ? -scale * scale * (bound + margin * (2 + bound)) : -reach * reach / 2;
  } else if (scores == PRODUCTS) {
    const QueryOf<QUERY> query(values, centre, scale, width, team);
    const double product = -bound * query.direction.inverse;
    double along, spread;
    query.along_centre(along, spread, team);
    if (METRIC == INNER_PRODUCT) least = scale * (product - along - margin * (fabs(product) + spread));
    else if (METRIC == COSINE) least = scale * scale * (1 - bound - along - margin * (2 + bound + spread));
    else least = (query.norm * query.norm * (1 - margin) - reach * reach) / 2;
  }
  // fmax turns the NaN of an infinite bound into a threshold that excludes nothing.
  return __double2float_rd(fmax(least, -(double)INF));
}
