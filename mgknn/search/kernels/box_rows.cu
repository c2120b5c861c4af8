// One block finds the box around one tile of the sorted rows. Defines: METRIC, ROW.
#include "pivots.cuh"

// `keys`, unless it is null, gets each slot's distance from the first pivot.
KERNEL __launch_bounds__(TILE * FRAME_TEAM) void box_rows(
    const ROW* rows, int n_rows, int width, const double* centre, double scale, const int* order,
    const double* inverses, const double* pivots, Box* boxes, float* keys) {
  const int slot = blockIdx.x * TILE + threadIdx.x / FRAME_TEAM;
  const i64 row = order[min(slot, n_rows - 1)];
  const ROW* x = rows + row * width;
  const double inverse = METRIC == COSINE ? inverses[row] : 1;
  Box box = box_around([=](int j) { return centred(x[j], inverse, centre[j]) * scale; }, pivots, width, Team(FRAME_TEAM));
  if (keys && slot < n_rows && threadIdx.x % FRAME_TEAM == 0) keys[slot] = box.least[0];
  for (int p = 0; p < PIVOTS; p++) box.least[p] = -tile_max(-box.least[p]), box.most[p] = tile_max(box.most[p]);
  if (threadIdx.x == 0) boxes[blockIdx.x] = box;
}
