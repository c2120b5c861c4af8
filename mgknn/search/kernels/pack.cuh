// The layout that the tensor cores read: [tile][chunk][vector][128 bytes], each 128 bytes swizzled
// in 16-byte units, so that a plain bulk copy lands it ready for wgmma.
// Defines: INTEGERS (the values are int8, not fp16), WHOLE (and the rows are bytes, which lose nothing).
#pragma once
#include "frame.cuh"

constexpr int BITS = INTEGERS ? 8 : 16, PER_WORD = 32 / BITS, PER_UNIT = 4 * PER_WORD;

// The largest size of a value, where -128 counts as 127 does.
template <class Column>
DEVICE double extent(Column column, int width, const Team& team) {
  double most = 0;
  for (int j = team.lane; j < width; j += team.size) most = fmax(most, fmax(column(j), column(j) * (-127.0 / 128)));
  return team.max(most);
}

// The power of two that brings a norm to just under 2^14, or for int8 an extent to just under 127.5.
// Values that are rounded anyway fill int8's range better with a unit of 12 significant bits.
// Either way the product of a row's and a query's unit is exact, and by the floor a normal float32.
DEVICE float unit_for(double size) {
  if (INTEGERS && !WHOLE) return __uint_as_float((__float_as_uint(fmax(size / 127.49, 0x1p-60)) + 0xFFF) & ~0xFFFu);
  return scalbnf(1.0f, ilogb(fmax(INTEGERS ? size * (2 / 127.5) : size * 0x1p-13, 0x1p-60)));
}

// The bits of the nearest value; `kept` is that value.
DEVICE u32 encode(double exact, double& kept) {
  if (INTEGERS) {
    kept = fmin(fmax(rint(exact), -128.0), 127.0);
    return (int)kept & 255;
  }
  // No subnormals, so nothing rests on how the hardware treats them.
  const Half half = to_half(fabs(exact) < 0x1p-14 ? 0.0f : (float)exact);
  kept = (float)half;
  return half.bits;
}

// Round `column(j) / unit` as vector `slot` of a tile of `height` vectors.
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
    for (int i = 0; i < PER_UNIT; i++) {
      const int j = (chunk * 8 + team.lane) * PER_UNIT + i;
      const double exact = j < width ? column(j) * shrink : 0;
      double kept;
      words[i / PER_WORD] |= encode(exact, kept) << (i % PER_WORD * BITS);
      lost = fma(exact - kept, exact - kept, lost);
    }
    tile[((i64)chunk * height + slot) * 8 + (team.lane ^ (slot & 7))] =
        make_uint4(words[0], words[1], words[2], words[3]);
  }
  return sqrt(team.sum(lost)) * unit;
}
