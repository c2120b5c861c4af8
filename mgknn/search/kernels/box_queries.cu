// The box around each query, and a key that sorts similar queries together and closed lists last.
// Defines: METRIC, MAP.
#include "pivots.cuh"

KERNEL void box_queries(const double* queries, int n_queries, int width, const double* centre, double scale,
                        const double* pivots, const int* counts, Box* spots, float* keys) {
  const Team team(FRAME_TEAM);
  const int at = (blockIdx.x * blockDim.x + threadIdx.x) / FRAME_TEAM;
  const Query query(queries + (i64)min(at, n_queries - 1) * width, centre, scale, width, team);
  const bool open = counts[at] == 0;
  const Box box = box_around(query, pivots, open ? width : 0, team);
  if (team.lane == 0) spots[at] = box, keys[at] = open ? box.least[0] : INF;
}
