// What a 1-bit product, the count of the bits that a query and a row share, says of their score.
// A score is the negated key. A key falls as more are shared, and rises with the row's own count.
// pack_bit_queries.cu and pack_bit_rows.cu give the facts. Defines: METRIC.
#pragma once
#include "booleans.cuh"

// For a row with `in_row` bits set, or as near to that as one that shares `both` can be.
DEVICE float bit_score(int both, float in_row, float4 query) {
  return -boolean_key<float>(both, query.x, fminf(fmaxf(in_row, both), query.y - query.x + both), query.y);
}

DEVICE float highest_score(int both, float4 query, float4 tile) { return bit_score(both, tile.x, query) * (1 - 0x1p-20f); }
DEVICE float lowest_score(int both, float4 query, float4 tile) { return bit_score(both, tile.y, query) * (1 + 0x1p-20f); }

// No product below this reaches the threshold. It is above `largest` if none up to that does.
DEVICE int least_shared(float threshold, int largest, float4 query, float4 tile) {
  if (highest_score(largest, query, tile) < threshold) return largest + 1;
  int low = 0, high = largest;
  while (low < high) {
    const int middle = (low + high) / 2;
    if (highest_score(middle, query, tile) < threshold) low = middle + 1;
    else high = middle;
  }
  return low;
}
