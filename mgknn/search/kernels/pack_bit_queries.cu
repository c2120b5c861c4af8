// Lay out queries of packed bits, padded to whole blocks, and open their lists.
// A query's facts are how many bits it has set, and how many there are. Defines: QUERY_BLOCK.
#include "lists.cuh"
#include "pack_bits.cuh"

KERNEL void pack_bit_queries(const double* queries, int n_queries, int width, int chunks, int n_bits,
                             uint4* packed, float4* facts, int* counts, float* thresholds) {
  const Team team(BIT_TEAM);
  const int at = (blockIdx.x * blockDim.x + threadIdx.x) / BIT_TEAM, length = at < n_queries ? width : 0;
  const double* values = queries + (i64)min(at, n_queries - 1) * width;
  const int count = pack_bits(values, length, packed + (i64)(at / QUERY_BLOCK) * chunks * QUERY_BLOCK * 8,
                              QUERY_BLOCK, at % QUERY_BLOCK, chunks, team);
  // One product cannot count the columns that are neither 0 nor 1.
  double largest = 0;
  for (int j = team.lane; j < length; j += team.size) largest = fmax(largest, values[j]);
  const bool plain = team.max(largest) < 256 && at < n_queries;
  if (team.lane) return;
  facts[at] = make_float4(count, n_bits, 0, 0);
  reset_list(plain ? 0 : GIVEN_UP, counts + at, thresholds + at);
}
