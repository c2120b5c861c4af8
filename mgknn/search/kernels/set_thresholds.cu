// Set each open list's threshold to the least score of a row whose key is within a bound: a radius,
// or the k-th key among other rows.
// Frame.least_scores in mgknn/search/frame.py is the same on the CPU; docs/bound.md derives both.
// Defines: METRIC.
#include "frame.cuh"

// A query's bound is the last of its `stride` values. With `direct`, a score is a negated distance.
KERNEL void set_thresholds(const double* queries, int n_queries, int width, const double* centre, double scale,
                           const double* bounds, int stride, double margin, int direct, const int* counts,
                           float* thresholds) {
  const Team team(FRAME_TEAM);
  const int at = (blockIdx.x * blockDim.x + threadIdx.x) / FRAME_TEAM;
  if (at >= n_queries || counts[at]) return;
  const Query query(queries + (i64)at * width, centre, scale, width, team);
  double along = 0, spread = 0;
  if (METRIC == COSINE || METRIC == INNER_PRODUCT) {
    for (int j = team.lane; j < width; j += team.size) {
      const double term = query.values[j] * query.inverse * centre[j];
      along += term;
      spread += fabs(term);
    }
    along = team.sum(along);
    spread = team.sum(spread);
  }
  if (team.lane) return;

  const double bound = bounds[(at + 1ll) * stride - 1];
  double least;
  if (METRIC == INNER_PRODUCT) {
    const double product = -bound * query.inverse;
    least = scale * (product - along - margin * (fabs(product) + spread));
  } else if (METRIC == COSINE && !direct) {
    least = scale * scale * (1 - bound - along - margin * (2 + bound + spread));
  } else {
    const double distance = METRIC == COSINE ? sqrt(2 * bound) : METRIC == SQEUCLIDEAN ? sqrt(bound) : bound;
    const double reach = distance * scale * (1 + margin);
    least = direct ? -reach : (query.norm * query.norm * (1 - margin) - reach * reach) / 2;
  }
  // fmax turns the NaN of an infinite bound into a threshold that excludes nothing.
  thresholds[at] = __double2float_rd(fmax(least, -(double)INF));
}
