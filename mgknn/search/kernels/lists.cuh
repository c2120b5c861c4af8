// A query's candidate list holds rows and, for each, an interval around its score (larger is nearer).
// Once verified, the interval's eight bytes hold the row's float64 key instead.
#pragma once
#include "common.cuh"

// The tensor-core screen leaves a row's bias out of its interval. These bracket that bias.
DEVICE float bias_floor(float bias) { return __fmaf_rd(fabsf(bias), -0x1p-22f, bias); }
DEVICE float bias_ceiling(float bias) { return __fmaf_ru(fabsf(bias), 0x1p-22f, bias); }

// Until k rows are known, the last places are blank. A blank sorts after every row with its key.
constexpr i64 BLANK = 1ll << 62;

// An empty list that accepts every row; or, with a `reason`, a closed one that accepts none.
DEVICE void reset_list(int reason, int* count, float* threshold) {
  *count = reason;
  *threshold = reason ? INF : -INF;
}

// How many of the first `high` entries of a sorted list come before (key, position).
template <class Positions>
DEVICE int entries_before(double key, i64 position, const double* keys, Positions positions, int high) {
  int low = 0;
  while (low < high) {
    const int middle = low + (high - low) / 2;
    if (keys[middle] < key || (keys[middle] == key && positions[middle] < position)) low = middle + 1;
    else high = middle;
  }
  return low;
}

// The whole block sorts a verified list by (key, row).
DEVICE void sort_list(int* found, double* keys, int count) {
  // A bitonic network whose comparators all point one way, so the list needs no padding.
  for (int half = 1; half < count; half *= 2) {
    for (int gap = half; gap; gap /= 2) {
      for (int pair = threadIdx.x;; pair += blockDim.x) {
        const int low = 2 * pair - (pair & (gap - 1));
        if (low >= count) break;
        const int high = low ^ (gap == half ? 2 * gap - 1 : gap);
        if (high >= count) continue;
        const double a = keys[low], b = keys[high];
        const int a_row = found[low], b_row = found[high];
        if (a < b || (a == b && a_row < b_row)) continue;
        keys[low] = b, found[low] = b_row;
        keys[high] = a, found[high] = a_row;
      }
      __syncthreads();
    }
  }
}
