// A mask by rows, as the tensor-core screens read it: one block a tile of the screening copy.
#include "common.cuh"

// Word w of a tile's four holds the 32 slots whose products go to the lanes w, w + 4, ... of a warp.
// Padding never passes.
KERNEL __launch_bounds__(TILE) void order_mask(const unsigned char* mask, const int* order, int n_rows, u32* words) {
  const int word = threadIdx.x / 32, bit = threadIdx.x % 32;
  const int slot = blockIdx.x * TILE + 8 * (bit / 2) + 2 * word + bit % 2;
  const u32 passing = __ballot_sync(~0u, slot < n_rows && passes(mask, order[slot]));
  if (bit == 0) words[4 * blockIdx.x + word] = passing;
}
