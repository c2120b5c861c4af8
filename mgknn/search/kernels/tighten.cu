// Between stages, one block a query: raise its threshold to the k-th largest lower bound in its
// list, and drop the rows whose upper bound falls short of that. Give up if more than `most` stay.
// The threshold is only a guess if that k is below the search's, or with `trust`: the share of the
// way by which each lower bound is moved towards its upper one.
#include "lists.cuh"

constexpr int BINS = 256, CACHED = 2048;

// Floats as unsigned integers in the same order, and back.
DEVICE u32 ordered(float value) {
  const u32 bits = __float_as_uint(value);
  return bits >> 31 ? ~bits : bits | 0x80000000u;
}
DEVICE float unordered(u32 key) { return __uint_as_float(key >> 31 ? key & 0x7FFFFFFFu : ~key); }

// `biases` is null when the intervals are complete. Rows from `n_rows` on are a tile's padding.
KERNEL __launch_bounds__(1024) void tighten(int k, float trust, int most, const float* biases, int n_rows,
                                            float* thresholds, int* counts, int* found, float2* intervals, int capacity) {
  __shared__ int histogram[BINS], wanted, kept;
  __shared__ u32 prefix, cached[CACHED];
  const int query = blockIdx.x, count = counts[query];
  if (!count || count >= MISSED) return;
  float threshold = thresholds[query];
  found += (i64)query * capacity;
  intervals += (i64)query * capacity;
  if (threadIdx.x == 0) wanted = k, kept = 0, prefix = 0;
  __syncthreads();
  if (count > capacity) {
    if (threadIdx.x == 0) reset_list(GIVEN_UP, counts + query, thresholds + query);
    return;
  }

  const auto lower_bound = [&](int i) {
    const int row = found[i];
    const float2 interval = intervals[i];
    const float end = trust ? fmaf(trust, interval.y - interval.x, interval.x) : interval.x;
    return ordered(row < n_rows ? __fsub_rd(end, biases ? bias_ceiling(biases[row]) : 0) : -INF);
  };
#pragma unroll 4
  for (int i = threadIdx.x; i < min(count, CACHED); i += blockDim.x) cached[i] = lower_bound(i);

  // Radix selection, a byte at a time from the top.
  for (int shift = 24; shift >= 0 && count >= k; shift -= 8) {
    for (int bin = threadIdx.x; bin < BINS; bin += blockDim.x) histogram[bin] = 0;
    __syncthreads();
    const u32 known = prefix;
    const int rank = wanted;
#pragma unroll 4
    for (int i = threadIdx.x; i < count; i += blockDim.x) {
      const u32 bin = ((i < CACHED ? cached[i] : lower_bound(i)) ^ known) >> shift;
      if (bin < BINS) atomicAdd(histogram + bin, 1);
    }
    __syncthreads();
    if (threadIdx.x < 32) {
      // Each lane owns eight bins, the largest values first; one of them holds the rank.
      const int top = BINS - 1 - 8 * threadIdx.x;
      int mine = 0;
      for (int i = 0; i < 8; i++) mine += histogram[top - i];
      int through = mine;
      for (int step = 1; step < 32; step *= 2) {
        const int earlier = __shfl_up_sync(~0u, through, step);
        if (threadIdx.x >= step) through += earlier;
      }
      int left = rank - (through - mine), bin = top;
      if (left > 0 && left <= mine) {
        while (left > histogram[bin]) left -= histogram[bin--];
        wanted = left;
        prefix = known | (u32)bin << shift;
      }
    }
    __syncthreads();
  }
  if (count >= k) threshold = fmaxf(threshold, unordered(prefix));

  // Compact in place: a round writes only to slots that it, or an earlier one, has read.
  for (int start = 0; start < count; start += blockDim.x) {
    const int i = start + threadIdx.x;
    const int row = i < count ? found[i] : n_rows;
    const float2 interval = i < count ? intervals[i] : make_float2(0, 0);
    __syncthreads();
    if (row < n_rows && __fsub_ru(interval.y, biases ? bias_floor(biases[row]) : 0) >= threshold) {
      const int at = atomicAdd(&kept, 1);
      found[at] = row;
      intervals[at] = interval;
    }
  }
  __syncthreads();
  if (threadIdx.x) return;
  if (kept > most) reset_list(GIVEN_UP, counts + query, thresholds + query);
  else counts[query] = kept, thresholds[query] = threshold;
}
