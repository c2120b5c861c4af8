// A query's candidate list holds rows and, for each, an interval around its score (larger is nearer).
// Once verified, the interval's eight bytes hold the row's float64 key instead.
#pragma once
#include "common.cuh"

// The tensor-core screen leaves a row's bias out of its interval. These bracket that bias.
DEVICE float bias_floor(float bias) { return __fmaf_rd(fabsf(bias), -0x1p-22f, bias); }
DEVICE float bias_ceiling(float bias) { return __fmaf_ru(fabsf(bias), 0x1p-22f, bias); }

// An empty list that accepts every row, or a closed one that accepts none.
DEVICE void open_list(bool open, int* count, float* threshold) {
  *count = open ? 0 : GIVEN_UP;
  *threshold = open ? -INF : INF;
}
