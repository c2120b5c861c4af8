// Fit: one block packs one tile of the screening copy, and records what the bound needs of it.
// Defines: METRIC, ROW, INTEGERS.
#include "lists.cuh"
#include "pack.cuh"

// facts: (largest rounding loss, largest norm, least bias, unit) of each tile.
KERNEL __launch_bounds__(TILE * FRAME_TEAM) void pack_rows(
    const ROW* rows, int n_rows, int width, int chunks, const double* centre, double scale,
    const int* order, const double* norms, const double* biases, const double* inverses,
    uint4* packed, float* packed_biases, float4* facts) {
  const Team team(FRAME_TEAM);
  const int slot = threadIdx.x / FRAME_TEAM, at = blockIdx.x * TILE + slot;
  const bool real = at < n_rows;
  const i64 row = real ? order[at] : 0;
  const ROW* x = rows + row * width;
  const double inverse = METRIC == COSINE ? inverses[row] : 1;
  const float bias = biases[row] * scale * scale;

  const float norm = tile_max(real ? above(norms[row] * scale) : 0);
  const auto column = [=](int j) { return centred(x[j], inverse, centre[j]) * scale; };
  const float unit = unit_for(INTEGERS ? tile_max(extent(column, real ? width : 0, team)) : norm);
  const double lost = pack(column, real ? width : 0, unit,
                           packed + (i64)blockIdx.x * chunks * TILE * 8, TILE, slot, chunks, team);
  const float most_lost = tile_max(above(lost));
  const float least_bias = -tile_max(real ? -bias_floor(bias) : -INF);

  if (real && team.lane == 0) packed_biases[at] = bias;
  if (threadIdx.x == 0) facts[blockIdx.x] = make_float4(most_lost, __fadd_ru(norm, most_lost), least_bias, unit);
}
