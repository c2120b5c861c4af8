// Round queries to float32 for the direct screen, padded to whole blocks, and open their lists.
// Defines: METRIC, MAP.
#include "booleans.cuh"
#include "frame.cuh"
#include "lists.cuh"

KERNEL void round_queries(const double* queries, int n_queries, int width, const double* centre, double scale,
                          double p, const double* coefficients, int nearest, float* rounded, float* slacks,
                          int* counts, float* thresholds) {
  const Team team(FRAME_TEAM);
  const int at = (blockIdx.x * blockDim.x + threadIdx.x) / FRAME_TEAM;
  const Query query(queries + (i64)min(at, n_queries - 1) * width, centre, scale, width, team);
  double slack = query.slack(coefficients);
  if (METRIC == MINKOWSKI) slack = (p < 1 ? width * pow(slack / width, p) : slack) + pow(width * 0x1p-95, 1 / fmax(p, 1.0));
  if ((METRIC == CANBERRA || METRIC == BRAYCURTIS) && least_size(query.values, width, team) * scale < 0x1p-100) slack = INF;
  const int count = at < n_queries ? query.first_count(slack, nearest) : GIVEN_UP;
  for (int j = team.lane; j < width; j += team.size) {
    // A value that is no float32 equals no row's, and neither does NaN.
    const double z = count ? 0 : query(j);
    rounded[(i64)at * width + j] = BOOLEAN ? z != 0 : METRIC == HAMMING && (float)z != z ? INF - INF : z;
  }
  if (team.lane) return;
  slacks[at] = count ? 0 : __double2float_ru(slack);
  reset_list(count, counts + at, thresholds + at);
}
