// One block packs one tile of a screening copy, and records what the bound needs of it.
// Defines: METRIC, MAP, ROW, INTEGERS, WHOLE.
#include "lists.cuh"
#include "pack.cuh"

// `groups` says which of the centres each tile has, and is null if there is only one.
// facts: (largest rounding loss, largest norm, least bias, unit) of each tile.
KERNEL __launch_bounds__(TILE * FRAME_TEAM) void pack_rows(
    const ROW* rows, int n_rows, int width, int chunks, const double* centres, const int* groups, double scale,
    const int* order, const double* directions, uint4* packed, float* biases, float4* facts) {
  const Team team(FRAME_TEAM);
  const int slot = threadIdx.x / FRAME_TEAM, at = blockIdx.x * TILE + slot;
  const bool real = at < n_rows;
  const i64 number = real ? order[at] : 0;
  const double* centre = centre_of(groups ? groups[blockIdx.x] : 0, centres, width);
  const RowOf<ROW> row{rows + number * width, Direction::load(directions, number), centre, scale, width};
  double own_norm, exact_bias;
  row.measure(own_norm, exact_bias, team);
  const float bias = exact_bias;

  const float norm = tile_max(real ? above(own_norm) : 0);
  const float unit = unit_for(INTEGERS ? tile_max(extent(row, real ? width : 0, team)) : norm);
  const double lost = pack(row, real ? width : 0, unit,
                           packed + (i64)blockIdx.x * chunks * TILE * 8, TILE, slot, chunks, team);
  const float most_lost = tile_max(above(lost));
  const float least_bias = -tile_max(real ? -bias_floor(bias) : -INF);

  if (real && team.lane == 0) biases[at] = bias;
  if (threadIdx.x == 0) facts[blockIdx.x] = make_float4(most_lost, __fadd_ru(norm, most_lost), least_bias, unit);
}
