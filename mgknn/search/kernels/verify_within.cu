// Radius search, one block a query: verify each survivor, and count those within the bound.
// The others get a key and a row that sort last.
// Defines: METRIC, ROW.
#include "distance.cuh"

constexpr int NO_ROW = 0x7FFFFFFF;

// `order` maps a screening copy's slots to rows, and is null when the lists hold rows already.
// Slots from `n_rows` on are a tile's padding. `hits` starts at zero.
KERNEL void verify_within(const double* queries, const ROW* rows, int n_rows, int width, double p,
                          const double* weights, const int* order, const double* bounds, int* hits,
                          const int* counts, int* found, double* keys, int capacity) {
  const int query = blockIdx.x, count = counts[query];
  if (count > capacity) return;
  const Team team(team_size(width));
  const i64 list = (i64)query * capacity;
  int mine = 0;
  for (int i = threadIdx.x / team.size; i < count; i += blockDim.x / team.size) {
    const int slot = found[list + i];
    const int row = slot >= n_rows ? 0 : order ? order[slot] : slot;
    const double key = Pair{queries + (i64)query * width, rows + (i64)row * width, width, team}.key(p, weights);
    const bool hit = slot < n_rows && key <= bounds[query];
    __syncwarp(team.mask);
    if (team.lane) continue;
    found[list + i] = hit ? row : NO_ROW;
    keys[list + i] = hit ? key : (double)INF;
    mine += hit;
  }
  if (mine) atomicAdd(hits + query, mine);
}
