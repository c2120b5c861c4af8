// One block a query: sort its verified list, and merge that with its best k among other rows.
// An entry's place is its own index plus the number of the other side's entries that come before it.
// Defines: ROOM (entries that are sorted in shared memory).
#include "lists.cuh"

// The positions of a list's rows. A block's `positions` ascend, and are null if they have no gaps.
struct Placed {
  i64 start;
  const i64* positions;
  const int* found;

  DEVICE i64 operator[](int i) const { return start + (positions ? positions[found[i]] : found[i]); }
};

// Copies the entries that may be among the k first, and counts them. Past ROOM, it only counts.
// Each thread finds the least of its keys, and the k-th least of those is a bound.
DEVICE int shortlist(const int* found, const double* keys, int length, int k, int* near_found, double* near_keys) {
  __shared__ double bound;
  __shared__ int kept;
  double least = INF;
  for (int i = threadIdx.x; i < length; i += blockDim.x) least = fmin(least, keys[i]);
  near_keys[threadIdx.x] = least;
  __syncthreads();
  int before = 0;
  for (int i = 0; i < blockDim.x; i++) before += near_keys[i] < least || (near_keys[i] == least && i < threadIdx.x);
  if (before == k - 1) bound = least, kept = 0;
  __syncthreads();
  for (int i = threadIdx.x; i < length; i += blockDim.x) {
    if (keys[i] > bound) continue;
    const int at = atomicAdd(&kept, 1);
    if (at < ROOM) near_keys[at] = keys[i], near_found[at] = found[i];
  }
  __syncthreads();
  return kept;
}

// A list that was closed adds nothing. A query's outcome is its list's count.
// `old_keys` is null if no rows came before.
KERNEL void admit(int k, i64 start, const i64* positions, const double* old_keys, const i64* old_positions,
                  double* new_keys, i64* new_positions, int* outcomes,
                  const int* counts, int* found, double* keys, int capacity) {
  const int query = blockIdx.x;
  const bool whole = counts[query] <= capacity;
  int length = whole ? counts[query] : 0;
  const int count = min(length, k);
  const i64 best = (i64)query * k;
  found += (i64)query * capacity;
  keys += (i64)query * capacity;
  if (threadIdx.x == 0) outcomes[query] = counts[query];
  __shared__ double near_keys[ROOM];
  __shared__ int near_found[ROOM];
  if (k <= blockDim.x && blockDim.x <= 256 && length > 2 * blockDim.x) {
    const int kept = shortlist(found, keys, length, k, near_found, near_keys);
    if (kept <= ROOM) keys = near_keys, found = near_found, length = kept;
  } else if (length <= ROOM) {
    for (int i = threadIdx.x; i < length; i += blockDim.x) near_keys[i] = keys[i], near_found[i] = found[i];
    keys = near_keys, found = near_found;
    __syncthreads();
  }
  sort_list(found, keys, length);
  const Placed placed{start, positions, found};

  for (int i = threadIdx.x; i < k; i += blockDim.x) {
    const double key = old_keys ? old_keys[best + i] : (double)INF;
    const i64 position = old_keys ? old_positions[best + i] : BLANK;
    const int place = i + entries_before(key, position, keys, placed, count);
    if (place < k) new_keys[best + place] = key, new_positions[best + place] = position;
  }
  for (int i = threadIdx.x; i < count; i += blockDim.x) {
    const i64 position = placed[i];
    const int place = i + (old_keys ? entries_before(keys[i], position, old_keys + best, old_positions + best, k) : 0);
    if (place < k) new_keys[best + place] = keys[i], new_positions[best + place] = position;
  }
}
