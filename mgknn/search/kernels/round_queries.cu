// Round queries to float32 for the direct screen, padded to whole blocks, and open their lists.
// Defines: METRIC.
#include "frame.cuh"
#include "lists.cuh"

KERNEL void round_queries(const double* queries, int n_queries, int width, const double* centre, double scale,
                          const double* coefficients, float* rounded, float* slacks, int* counts,
                          float* thresholds) {
  const Team team(FRAME_TEAM);
  const int at = (blockIdx.x * blockDim.x + threadIdx.x) / FRAME_TEAM;
  const Query query(queries + (i64)min(at, n_queries - 1) * width, centre, scale, width, team);
  const double slack = query.slack(coefficients);
  const bool open = at < n_queries && query.screenable(slack);
  for (int j = team.lane; j < width; j += team.size) rounded[(i64)at * width + j] = open ? query[j] : 0;
  if (team.lane) return;
  slacks[at] = open ? __double2float_ru(slack) : 0;
  open_list(open, counts + at, thresholds + at);
}
