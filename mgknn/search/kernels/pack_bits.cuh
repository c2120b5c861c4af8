// Packed bits in the layout of pack.cuh. Each value holds eight columns in its lowest byte.
#pragma once
#include "common.cuh"

constexpr int BIT_TEAM = 8;

// Write `values` as vector `slot` of a tile of `height` vectors, or zeros if `width` is 0.
// Returns how many bits are set.
template <class T>
DEVICE int pack_bits(const T* values, int width, uint4* tile, int height, int slot, int chunks, const Team& team) {
  int count = 0;
  for (int chunk = 0; chunk < chunks; chunk++) {
    u32 words[4] = {0, 0, 0, 0};
#pragma unroll
    for (int i = 0; i < 16; i++) {
      const int j = (chunk * 8 + team.lane) * 16 + i;
      if (j < width) words[i / 4] |= ((u32)values[j] & 255) << (i % 4 * 8);
    }
    count += __popc(words[0]) + __popc(words[1]) + __popc(words[2]) + __popc(words[3]);
    tile[((i64)chunk * height + slot) * 8 + (team.lane ^ (slot & 7))] = make_uint4(words[0], words[1], words[2], words[3]);
  }
  return team.sum(count);
}
