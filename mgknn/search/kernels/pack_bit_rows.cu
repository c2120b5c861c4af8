// Fit, one block a tile: copy rows of packed bits in their sorted order.
// A tile's facts are the fewest and the most bits that one of its rows has set.
#include "pack_bits.cuh"

KERNEL __launch_bounds__(TILE * BIT_TEAM) void pack_bit_rows(const unsigned char* rows, int n_rows, int width, int chunks,
                                                             const int* order, uint4* packed, float4* facts) {
  __shared__ int fewest, most;
  if (threadIdx.x == 0) fewest = 8 * width, most = 0;
  __syncthreads();
  const Team team(BIT_TEAM);
  const int slot = threadIdx.x / BIT_TEAM, at = blockIdx.x * TILE + slot;
  const bool real = at < n_rows;
  const int count = pack_bits(rows + (real ? (i64)order[at] * width : 0), real ? width : 0,
                              packed + (i64)blockIdx.x * chunks * TILE * 8, TILE, slot, chunks, team);
  if (real && team.lane == 0) atomicMin(&fewest, count), atomicMax(&most, count);
  __syncthreads();
  if (threadIdx.x == 0) facts[blockIdx.x] = make_float4(fewest, most, 0, 0);
}
