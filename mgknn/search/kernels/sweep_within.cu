// One step of the exhaustive float64 radius search: append the rows of [start, stop) within the bound.
// Defines: METRIC, ROW.
#include "distance.cuh"

// The caller leaves room in each list for the whole step. A query's bound is the last of its `stride` values.
// Under a mask, `passing` lists its rows and [start, stop) is a range of that list.
KERNEL void sweep_within(const double* queries, const ROW* rows, int width, double p, const double* weights,
                         const int* passing, int start, int stop, const double* bounds, int stride,
                         int* counts, int* found, double* keys, int capacity) {
  const int query = blockIdx.x;
  const Team team(team_size(width));
  const int teams = blockDim.x / team.size;
  const i64 list = (i64)query * capacity;
  for (int i = start + blockIdx.y * teams + threadIdx.x / team.size; i < stop; i += gridDim.y * teams) {
    const int row = passing ? passing[i] : i;
    const double key = Pair{queries + (i64)query * width, rows + (i64)row * width, width, team}.key(p, weights);
    if (team.lane || key > bounds[(query + 1ll) * stride - 1]) continue;
    const int at = atomicAdd(counts + query, 1);
    found[list + at] = row;
    keys[list + at] = key;
  }
}
