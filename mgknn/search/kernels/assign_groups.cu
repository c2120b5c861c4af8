// Fit: a key that sorts the rows by the centre that is nearest, and then by their bias around it.
// Defines: METRIC, MAP, ROW.
#include "frame.cuh"

// The keys of a group are within half of `spacing` of its number times that.
KERNEL void assign_groups(const ROW* rows, int n_rows, int width, const double* centres, int n_groups, double scale,
                          const double* directions, double spacing, double* keys) {
  const Team team(FRAME_TEAM);
  const i64 at = ((i64)blockIdx.x * blockDim.x + threadIdx.x) / FRAME_TEAM;
  if (at >= n_rows) return;
  const Direction direction = Direction::load(directions, at);
  double least = (double)INF, key = 0;
  for (int group = 0; group < n_groups; group++) {
    double norm, bias;
    RowOf<ROW>{rows + at * width, direction, centre_of(group, centres, width), scale, width}.measure(norm, bias, team);
    if (norm < least) least = norm, key = group * spacing + (METRIC == COSINE ? bias / scale : norm);
  }
  if (team.lane == 0) keys[at] = key;
}
