// One step of the exhaustive float64 radius search: append the rows of [start, stop) within the bound.
// Defines: METRIC, ROW.
#include "distance.cuh"

// The caller leaves room in each list for the whole step.
KERNEL void sweep_within(const double* queries, const ROW* rows, int width, double p, const double* weights,
                         int start, int stop, const double* bounds,
                         int* counts, int* found, double* keys, int capacity) {
  const int query = blockIdx.x;
  const Team team(team_size(width));
  const int teams = blockDim.x / team.size;
  const i64 list = (i64)query * capacity;
  for (int row = start + blockIdx.y * teams + threadIdx.x / team.size; row < stop; row += gridDim.y * teams) {
    const double key = Pair{queries + (i64)query * width, rows + (i64)row * width, width, team}.key(p, weights);
    if (team.lane || key > bounds[query]) continue;
    const int at = atomicAdd(counts + query, 1);
    found[list + at] = row;
    keys[list + at] = key;
  }
}
