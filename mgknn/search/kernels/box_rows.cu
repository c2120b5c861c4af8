// One block finds the box around one tile of the sorted rows. Defines: METRIC, MAP, ROW.
#include "pivots.cuh"

// `keys`, unless it is null, gets each slot's distance from the first pivot.
KERNEL __launch_bounds__(TILE * FRAME_TEAM) void box_rows(
    const ROW* rows, int n_rows, int width, const double* centre, double scale, const int* order,
    const double* directions, const double* pivots, Box* boxes, float* keys) {
  const int slot = blockIdx.x * TILE + threadIdx.x / FRAME_TEAM;
  const i64 number = order[min(slot, n_rows - 1)];
  const RowOf<ROW> row{rows + number * width, Direction::load(directions, number), centre, scale, width};
  Box box = box_around(row, pivots, width, Team(FRAME_TEAM));
  if (keys && slot < n_rows && threadIdx.x % FRAME_TEAM == 0) keys[slot] = box.least[0];
  for (int p = 0; p < PIVOTS; p++) box.least[p] = -tile_max(-box.least[p]), box.most[p] = tile_max(box.most[p]);
  if (threadIdx.x == 0) boxes[blockIdx.x] = box;
}
