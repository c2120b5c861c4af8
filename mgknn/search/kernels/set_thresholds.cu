// Close each open list to the rows whose keys exceed its query's bound. Defines: METRIC, MAP, QUERY.
#include "thresholds.cuh"

// A query's bound is the last of its `stride` values.
KERNEL void set_thresholds(const QUERY* queries, int n_queries, int width, const double* centre, double scale, double p,
                           double margin, int scores, const double* bounds, int stride, float* thresholds,
                           const int* counts) {
  const Team team(FRAME_TEAM);
  const i64 at = (blockIdx.x * blockDim.x + threadIdx.x) / FRAME_TEAM;
  if (at >= n_queries || counts[at]) return;
  const float least = least_score(bounds[(at + 1) * stride - 1], queries + at * width, width, centre, scale, p, margin, scores, team);
  if (team.lane == 0) thresholds[at] = least;
}
