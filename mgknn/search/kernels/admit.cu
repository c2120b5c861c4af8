// One block a query: sort its verified list, and merge that with its best k among other rows.
// An entry's place is its own index plus the number of the other side's entries that come before it.
#include "lists.cuh"

// Until k rows are known, the last places are blank. A blank sorts after every row with its key.
constexpr i64 BLANK = 1ll << 62;

// The positions of a list's rows. A block's `positions` ascend, and are null if they have no gaps.
struct Placed {
  i64 start;
  const i64* positions;
  const int* found;

  DEVICE i64 operator[](int i) const { return start + (positions ? positions[found[i]] : found[i]); }
};

// A list that was given up adds nothing.
// `old_keys` is null if no rows came before.
KERNEL void admit(int k, i64 start, const i64* positions, const double* old_keys, const i64* old_positions,
                  double* new_keys, i64* new_positions, bool* given_up,
                  const int* counts, int* found, double* keys, int capacity) {
  const int query = blockIdx.x;
  const bool whole = counts[query] <= capacity;
  const int length = whole ? counts[query] : 0, count = min(length, k);
  const i64 best = (i64)query * k;
  found += (i64)query * capacity;
  keys += (i64)query * capacity;
  if (threadIdx.x == 0) given_up[query] = !whole;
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
