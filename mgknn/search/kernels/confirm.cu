// After a search whose thresholds were guesses: a query's answer stands if no row with a key up to
// its k-th can score below its threshold. Otherwise it gets back the best that it had before.
// Defines: METRIC, MAP, QUERY.
#include "lists.cuh"
#include "thresholds.cuh"

// `old_keys` is null if no rows came before.
KERNEL void confirm(const QUERY* queries, int n_queries, int width, const double* centre, double scale, double p,
                    double margin, int scores, double* keys, int k, const float* thresholds,
                    i64* positions, const double* old_keys, const i64* old_positions, int* outcomes) {
  const Team team(FRAME_TEAM);
  const i64 at = (blockIdx.x * blockDim.x + threadIdx.x) / FRAME_TEAM;
  if (at >= n_queries || outcomes[at] >= MISSED) return;
  const float least = least_score(keys[(at + 1) * k - 1], queries + at * width, width, centre, scale, p, margin, scores, team);
  if (least >= thresholds[at]) return;
  __syncwarp(team.mask);
  for (i64 i = at * k + team.lane; i < (at + 1) * k; i += team.size)
    keys[i] = old_keys ? old_keys[i] : (double)INF, positions[i] = old_keys ? old_positions[i] : BLANK;
  if (team.lane == 0) outcomes[at] = MISSED;
}
