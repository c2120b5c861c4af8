// The keys of one sparse query and a range of sparse rows, for a block of THREADS threads.
// They have the bits that search/sparse/keys.py gives: every sum runs through the columns in order.
#pragma once
#include "lists.cuh"

// gpu/sparse.py has the same numbers.
constexpr int THREADS = 256, SPAN = 4096;

// Compressed rows, each with a label. gpu/sparse.py writes these five words.
template <class Label>
struct Sparse {
  const i64* offsets;
  const int* columns;
  const double* values;
  const Label* labels;
  i64 count;
};
using Vectors = Sparse<double>;  // Labelled with their sizes.
using Postings = Sparse<int>;    // One list of rows for each column that is used, labelled with it.

// The first of the ascending items from `low` to `high` that is at least `wanted`, or else `high`.
DEVICE int first_from(const int* items, int low, int high, int wanted) {
  while (low < high) {
    const int middle = low + (high - low) / 2;
    if (items[middle] < wanted) low = middle + 1;
    else high = middle;
  }
  return low;
}

// Outside this range a sum has overflowed, or may have lost terms to underflow.
DEVICE bool is_moderate(double sum) { return sum >= 0x1p-450 && sum <= 0x1p450; }

struct SparseQuery {
  const Vectors queries, rows;
  const Postings postings;
  const int metric, query;

  // `add(total, difference)` over the columns that the query or the row has.
  template <class Add>
  DEVICE double over_gaps(int row, Add add) const {
    i64 q = queries.offsets[query], x = rows.offsets[row];
    const i64 q_end = queries.offsets[query + 1], x_end = rows.offsets[row + 1];
    double total = 0;
    while (q < q_end || x < x_end) {
      const bool in_query = x == x_end || (q < q_end && queries.columns[q] <= rows.columns[x]);
      const bool in_row = q == q_end || (x < x_end && rows.columns[x] <= queries.columns[q]);
      total = add(total, (in_query ? queries.values[q] : 0.0) - (in_row ? rows.values[x] : 0.0));
      q += in_query, x += in_row;
    }
    return total;
  }

  DEVICE double direct(int row) const {
    if (metric == MANHATTAN) return over_gaps(row, [](double s, double d) { return s + fabs(d); });
    const double plain = over_gaps(row, [](double s, double d) { return s + d * d; });
    if (metric == SQEUCLIDEAN) return plain;
    if (is_moderate(plain)) return sqrt(plain);
    const double most = over_gaps(row, [](double s, double d) { return fmax(s, fabs(d)); });
    if (most == 0 || isinf(most)) return most;
    const int e = ilogb(most) + 1;
    return scalbn(sqrt(over_gaps(row, [=](double s, double d) { return s + scalbn(d, -e) * scalbn(d, -e); })), e);
  }

  DEVICE double key(int row, double shared) const {
    if (metric == INNER_PRODUCT) return isfinite(shared) ? -shared : -(double)INF;
    const double asked = queries.labels[query], size = rows.labels[row];
    if (metric == COSINE) {
      const double scale = sqrt(asked * size);
      return scale == 0 ? 1.0 : fmin(fmax(1 - shared / scale, 0.0), 2.0);
    }
    const double total = asked + size, sum = total - 2 * shared;
    if (!(4 * sum >= total) || !is_moderate(total)) return direct(row);
    return metric == EUCLIDEAN ? sqrt(sum) : sum;
  }

  // shared[row - first] = what the query shares with that row, for SPAN rows.
  DEVICE void share(int first, double* shared) const {
    __shared__ int edges[THREADS];
    __shared__ double weights[THREADS / 2];
    const int thread = threadIdx.x, n_lists = (int)postings.count;
    const i64 end = queries.offsets[query + 1];
    for (int at = thread; at < SPAN; at += THREADS) shared[at] = 0;
    for (i64 begin = queries.offsets[query]; begin < end; begin += THREADS / 2) {
      const int n_terms = (int)min(end - begin, (i64)(THREADS / 2));
      __syncthreads();
      // Two threads a column find where its list enters these rows, and where it leaves them.
      if (thread / 2 < n_terms) {
        const int column = queries.columns[begin + thread / 2];
        const int list = first_from(postings.labels, 0, n_lists, column);
        int edge = 0;
        if (list < n_lists && postings.labels[list] == column) {
          const int low = (int)postings.offsets[list], high = (int)postings.offsets[list + 1];
          edge = first_from(postings.columns, low, high, first + thread % 2 * SPAN);
        }
        edges[thread] = edge;
        if (thread % 2) weights[thread / 2] = queries.values[begin + thread / 2];
      }
      __syncthreads();
      // A column at a time. No row is twice in its list, so the sums need no atomics.
      for (int term = 0; term < n_terms; term++) {
        const int low = edges[2 * term], count = edges[2 * term + 1] - low;
        if (!count) continue;
        const double q = weights[term];
        for (int at = thread; at < count; at += THREADS) {
          const double x = postings.values[low + at];
          const double part = metric == MANHATTAN ? fmax(fmin(q < 0 ? -x : x, fabs(q)), 0.0) : q * x;
          shared[postings.columns[low + at] - first] += part;
        }
        __syncthreads();
      }
    }
    __syncthreads();
  }

  // This block's `length` rows, a multiple of SPAN, in ascending rounds of one a thread. Each row
  // that passes goes to `take(row, key)`, and all threads call `round_over()` after each round.
  template <class Take, class RoundOver>
  DEVICE void scan(int length, const unsigned char* mask, Take take, RoundOver round_over) const {
    __shared__ double shared[SPAN];
    const int start = (int)blockIdx.y * length, stop = min(start + length, (int)rows.count);
    for (int first = start; first < stop; first += SPAN) {
      share(first, shared);
      // A thread reads only the sums that it is the one to clear, so the next span need not wait.
      for (int round = first; round < min(first + SPAN, stop); round += THREADS) {
        const int row = round + (int)threadIdx.x;
        if (row < stop && (!mask || passes(mask, row))) take(row, key(row, shared[row - first]));
        round_over();
      }
    }
  }
};
