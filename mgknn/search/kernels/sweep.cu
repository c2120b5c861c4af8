// One step of the exhaustive float64 search: append the rows of [start, stop) that beat a query's
// k-th key so far. Rows come in ascending order, so one that only ties with it has lost.
// Defines: METRIC, ROW.
#include "distance.cuh"

// The caller leaves room in each list for the whole step. k is 0 until the lists have been ranked.
// Under a mask, `passing` lists its rows and [start, stop) is a range of that list.
KERNEL void sweep(const double* queries, const ROW* rows, int width, double p, const double* weights,
                  const int* passing, int start, int stop, int k,
                  int* counts, int* found, double* keys, int capacity) {
  const int query = blockIdx.x;
  const Team team(team_size(width));
  const int teams = blockDim.x / team.size;
  const i64 list = (i64)query * capacity;
  for (int i = start + blockIdx.y * teams + threadIdx.x / team.size; i < stop; i += gridDim.y * teams) {
    const int row = passing ? passing[i] : i;
    const double key = Pair{queries + (i64)query * width, rows + (i64)row * width, width, team}.key(p, weights);
    if (team.lane || (k && !(key < keys[list + k - 1]))) continue;
    const int at = atomicAdd(counts + query, 1);
    found[list + at] = row;
    keys[list + at] = key;
  }
}
