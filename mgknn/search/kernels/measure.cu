// Fit: each row's centred norm before scaling, and a key by which the rows are sorted or checked.
// Defines: METRIC, MAP, ROW.
#include "frame.cuh"

KERNEL void measure(const ROW* rows, int n_rows, int width, const double* centre,
                    double* norms, double* keys, double* directions) {
  const Team team(FRAME_TEAM);
  const i64 at = ((i64)blockIdx.x * blockDim.x + threadIdx.x) / FRAME_TEAM;
  if (at >= n_rows) return;
  const ROW* x = rows + at * width;
  const RowOf<ROW> row{x, METRIC == COSINE ? Direction::of(x, width, team) : Direction(), centre, 1, width};
  double norm, key;
  row.measure(norm, key, team);
  if (METRIC == HAMMING || METRIC == CANBERRA || METRIC == BRAYCURTIS) key = least_size(x, width, team);
  else if (METRIC != COSINE) key = norm;
  if (team.lane) return;
  norms[at] = norm, keys[at] = key;
  if (METRIC == COSINE) row.direction.store(directions, at);
}
