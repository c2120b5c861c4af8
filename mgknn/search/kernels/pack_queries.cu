// Pack queries for the tensor-core screen, padded to whole blocks, and open their lists.
// Defines: METRIC, ROW (the type of the queries), INTEGERS, QUERY_BLOCK.
#include "lists.cuh"
#include "pack.cuh"

// facts: (factor of a tile's rounding loss, factor of its norm, slack, unit) of each query.
KERNEL void pack_queries(const ROW* queries, int n_queries, int width, int chunks, const double* centre,
                         double scale, const double* coefficients, double accumulation,
                         uint4* packed, float4* facts, int* counts, float* thresholds) {
  const Team team(FRAME_TEAM);
  const int at = (blockIdx.x * blockDim.x + threadIdx.x) / FRAME_TEAM;
  const QueryOf<ROW> query(queries + (i64)min(at, n_queries - 1) * width, centre, scale, width, team);
  const double slack = query.slack(coefficients);
  const bool open = at < n_queries && query.screenable(slack);
  const double norm = open ? query.norm : 0;
  const auto column = [&](int j) { return query[j]; };
  const float unit = unit_for(INTEGERS ? extent(column, open ? width : 0, team) : norm);
  const double lost = pack(column, open ? width : 0, unit,
                           packed + (i64)(at / QUERY_BLOCK) * chunks * QUERY_BLOCK * 8, QUERY_BLOCK,
                           at % QUERY_BLOCK, chunks, team);
  if (team.lane) return;
  facts[at] = make_float4(above(norm), above(lost + accumulation * (norm + lost)), open ? above(slack) : 0, unit);
  open_list(open, counts + at, thresholds + at);
}
