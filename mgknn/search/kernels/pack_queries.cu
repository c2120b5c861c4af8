// Pack queries for the tensor-core screen, padded to whole blocks, and open their lists.
// Defines: METRIC, MAP, ROW (the type of the queries), INTEGERS, WHOLE, QUERY_BLOCK.
#include "lists.cuh"
#include "pack.cuh"

// With `centres`, row g of the grid packs them all around centre g, after those of the rows before.
// An offset then takes a score around that centre to one that is the same for every centre.
// facts: (factor of a tile's rounding loss, factor of its norm, slack, unit) of each query.
KERNEL void pack_queries(const ROW* queries, int n_queries, int width, int chunks, const double* centre,
                         const double* centres, double scale, const double* coefficients, double accumulation,
                         int nearest, uint4* packed, float4* facts, float* offsets, int* counts, float* thresholds) {
  const Team team(FRAME_TEAM);
  const int at = (blockIdx.x * blockDim.x + threadIdx.x) / FRAME_TEAM;
  const i64 place = (i64)blockIdx.y * gridDim.x * (blockDim.x / FRAME_TEAM) + at;
  QueryOf<ROW> query(queries + (i64)min(at, n_queries - 1) * width, centre, scale, width, team);
  const int count = at < n_queries ? query.first_count(query.slack(coefficients), nearest) : GIVEN_UP;
  const bool open = !count;
  double offset = 0;
  if (centres && open) {
    double along, spread;
    query.centre_on(centre_of(blockIdx.y, centres, width), team);
    query.along_centre(along, spread, team);
    offset = METRIC == COSINE ? (along - 1) * scale * scale : -query.norm * query.norm / 2;
  }
  const double norm = open ? query.norm : 0, slack = query.slack(coefficients) + fabs(offset) * 0x1p-23;
  const float unit = unit_for(INTEGERS ? extent(query, open ? width : 0, team) : norm);
  const double lost = pack(query, open ? width : 0, unit, packed + place / QUERY_BLOCK * chunks * QUERY_BLOCK * 8,
                           QUERY_BLOCK, at % QUERY_BLOCK, chunks, team);
  if (team.lane) return;
  facts[place] = make_float4(above(norm), above(lost + accumulation * (norm + lost)), open ? above(slack) : 0, unit);
  if (centres) offsets[place] = offset;
  if (blockIdx.y == 0) reset_list(count, counts + at, thresholds + at);
}
