// The fp16 layout that the tensor cores read: [tile][chunk of 64 columns][vector][128 bytes], each
// 128 bytes swizzled in 16-byte units, so that a plain bulk copy lands it ready for wgmma.
#pragma once
#include "frame.cuh"

// The power of two that brings `norm` to just under 2^14. Its floor keeps the product of a row's
// and a query's unit a normal float32.
DEVICE float unit_for(double norm) { return scalbnf(1.0f, ilogb(fmax(norm, 0x1p-47)) - 13); }

// Round `column(j) / unit` to fp16 as vector `slot` of a tile of `height` vectors.
// Returns the norm of what the rounding lost, measured rather than estimated.
template <class Column>
DEVICE double pack(Column column, int width, float unit, uint4* tile, int height, int slot, int chunks,
                   const Team& team) {
  static_assert(FRAME_TEAM == 8, "a lane writes one of a chunk's eight units");
  const double shrink = 1.0 / unit;
  double lost = 0;
  for (int chunk = 0; chunk < chunks; chunk++) {
    u32 words[4] = {0, 0, 0, 0};
#pragma unroll
    for (int i = 0; i < 8; i++) {
      const int j = chunk * 64 + team.lane * 8 + i;
      const double exact = j < width ? column(j) * shrink : 0;
      // No subnormals, so nothing rests on how the hardware treats them.
      const Half half = to_half(fabs(exact) < 0x1p-14 ? 0.0f : (float)exact);
      const double error = exact - (float)half;
      lost = fma(error, error, lost);
      words[i / 2] |= (u32)half.bits << (i % 2 * 16);
    }
    tile[((i64)chunk * height + slot) * 8 + (team.lane ^ (slot & 7))] =
        make_uint4(words[0], words[1], words[2], words[3]);
  }
  return sqrt(team.sum(lost)) * unit;
}

// A float32 above `value`, with room for the float64 rounding that went into it.
DEVICE float above(double value) { return __double2float_ru(value * (1 + 0x1p-30)); }
