// One block a query: replace each surviving candidate's interval with its float64 key.
// Defines: METRIC, ROW, QUERY.
#include "distance.cuh"

// `order` maps a screening copy's slots to rows, and is null when the lists hold rows already.
KERNEL void verify(const QUERY* queries, const ROW* rows, int width, double p, const double* weights,
                   const int* order, const int* counts, int* found, double* keys, int capacity) {
  const int query = blockIdx.x, count = counts[query];
  if (count > capacity) return;
  const Team team(team_size(width));
  const i64 list = (i64)query * capacity;
  for (int i = threadIdx.x / team.size; i < count; i += blockDim.x / team.size) {
    const int row = order ? order[found[list + i]] : found[list + i];
    const double key = Pair{queries + (i64)query * width, rows + (i64)row * width, width, team}.key(p, weights);
    __syncwarp(team.mask);
    if (team.lane == 0) found[list + i] = row, keys[list + i] = key;
  }
}
