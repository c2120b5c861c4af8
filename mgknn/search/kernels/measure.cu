// Fit: each row's centred norm and bias, before scaling. Defines: METRIC, ROW.
#include "frame.cuh"

KERNEL void measure(const ROW* rows, int n_rows, int width, const double* centre,
                    double* norms, double* biases, double* inverses) {
  const Team team(FRAME_TEAM);
  const i64 row = ((i64)blockIdx.x * blockDim.x + threadIdx.x) / FRAME_TEAM;
  if (row >= n_rows) return;
  const ROW* x = rows + row * width;
  const double inverse = METRIC == COSINE ? inverse_norm(x, width, team) : 1;
  double square = 0, along = 0;
  for (int j = team.lane; j < width; j += team.size) {
    const double y = centred(x[j], inverse, centre[j]);
    square = fma(y, y, square);
    if (METRIC == COSINE) along = fma(y, centre[j], along);
  }
  square = team.sum(square);
  along = team.sum(along);
  if (team.lane) return;
  norms[row] = isnan(square) ? (double)INF : sqrt(square);
  biases[row] = METRIC == COSINE ? -along : METRIC == INNER_PRODUCT ? 0 : square / 2;
  if (METRIC == COSINE) inverses[row] = inverse;
}
