// The float32 screen, straight from the original rows: direct differences, or plain products for
// INNER_PRODUCT. A block scores 128 queries against tiles of 128 rows, 8 x 8 pairs a thread, and
// appends the rows that the bound cannot exclude. It runs on any GPU.
// Defines: METRIC, MAP, ROW, WORK (the type in which rows are centred and scaled), PRUNED (rows and
// queries are taken in sorted order, and tiles that no query can reach are skipped), and perhaps MASKED.
#include "costs.cuh"
#include "pivots.cuh"

constexpr int QUERIES = 128, COLUMNS = 16, THREADS = 256, EACH = 8;
static_assert(QUERIES == TILE && THREADS * EACH == TILE * COLUMNS && THREADS * EACH * EACH == TILE * QUERIES, "");

// A thread's i-th row or query: two runs of four, which it reads from shared memory as float4.
DEVICE int member(int thread, int i) { return 64 * (i / 4) + 4 * thread + i % 4; }

// row_facts: each row's direction for COSINE, its centred norm for INNER_PRODUCT, else unused.
// If PRUNED, `boxes` has one box for each tile of `row_order`, and `spots` one for each query.
KERNEL __launch_bounds__(THREADS, 2) void scan_direct(
    const float* queries, const float* slacks, const ROW* rows, int n_rows, int width, const double* centre,
    double scale, const double* row_facts, float p, float relative,
    const int* row_order, const Box* boxes, const i64* query_order, const Box* spots, const int* tiles, int n_tiles,
    const float* thresholds, int* counts, int* found, float2* intervals, int capacity, const unsigned char* mask) {
  __shared__ __align__(16) float q_shared[COLUMNS][QUERIES + 4], x_shared[COLUMNS][TILE + 4];
  __shared__ float cuts[QUERIES];
  __shared__ int query_at[QUERIES], row_at[TILE], near[THREADS], n_near;
  __shared__ Box reached[PRUNED ? QUERIES : 1];
  const int low = threadIdx.x % 16, high = threadIdx.x / 16;
  const int first_query = blockIdx.x * QUERIES;
  const auto query_in = [&](int slot) { return PRUNED ? query_at[slot] : first_query + slot; };
  if (threadIdx.x < QUERIES) {
    if (PRUNED) query_at[threadIdx.x] = query_order[first_query + threadIdx.x];
    const int query = query_in(threadIdx.x);
    const float reach = reach_for(thresholds[query], slacks[query], relative);
    cuts[threadIdx.x] = cost_at(reach, p);
    if (PRUNED) reached[threadIdx.x] = spots[query].grown(reach);
  }

  const auto screen = [&](int tile) {
    const int first_row = tile * TILE;
    const auto row_in = [&](int slot) { return PRUNED ? row_at[slot] : min(first_row + slot, n_rows - 1); };
    if (PRUNED) {
      __syncthreads();
      if (threadIdx.x < TILE) row_at[threadIdx.x] = row_order[min(first_row + (int)threadIdx.x, n_rows - 1)];
    }
    float cost[EACH][EACH] = {}, q_size[EACH] = {}, x_size[EACH] = {};
    for (int start = 0; start < width; start += COLUMNS) {
      // Stage 16 columns of both sides, putting the rows in the frame on the way.
      __syncthreads();
      if (start + low < width) {
        const WORK middle = centre[start + low], factor = MAP == WEIGHTS ? centre[width + start + low] * scale : scale;
#pragma unroll
        for (int i = 0; i < EACH; i++) {
          const int slot = high + 16 * i, row = row_in(slot);
          WORK x = rows[(i64)row * width + start + low];
          if (METRIC == COSINE) x = Direction::load(row_facts, row)(x);
          x_shared[low][slot] = BOOLEAN ? x != 0 : (x - middle) * factor;
          q_shared[low][slot] = queries[(i64)query_in(slot) * width + start + low];
        }
      }
      __syncthreads();

      const int columns = min(COLUMNS, width - start);
#pragma unroll 2
      for (int j = 0; j < columns; j++) {
        float q[EACH], x[EACH];
#pragma unroll
        for (int i = 0; i < EACH; i++) q[i] = q_shared[j][member(high, i)], x[i] = x_shared[j][member(low, i)];
#pragma unroll
        for (int i = 0; i < (METRIC == BRAYCURTIS || BOOLEAN ? EACH : 0); i++) q_size[i] += fabsf(q[i]), x_size[i] += fabsf(x[i]);
#pragma unroll
        for (int m = 0; m < EACH; m++)
#pragma unroll
          for (int i = 0; i < EACH; i++) cost[m][i] = add(cost[m][i], q[m], x[i], p);
      }
    }

#pragma unroll
    for (int i = 0; i < EACH; i++) {
      if (first_row + member(low, i) >= n_rows) continue;
      const int row = row_in(member(low, i));
      // A zero row is as far from a unit query as an orthogonal one. A product gets the benefit of its error.
      float shift = 0;
      if (METRIC == COSINE && Direction::load(row_facts, row).inverse == 0) shift = scale * scale;
      if (METRIC == INNER_PRODUCT) shift = -__double2float_ru(row_facts[row] * scale * relative);
#pragma unroll
      for (int m = 0; m < EACH; m++) {
        float total = METRIC == COSINE || METRIC == INNER_PRODUCT ? cost[m][i] + shift : cost[m][i];
        if (METRIC == BRAYCURTIS) total *= reciprocal(q_size[m] + TINY + x_size[i]);
        if (BOOLEAN) total = boolean_key<float>(total, q_size[m], x_size[i], width);
        if (total > cuts[member(high, m)] || (MASKED && !passes(mask, row))) continue;
        const int query = query_in(member(high, m));
        const int at = atomicAdd(counts + query, 1);
        if (at >= capacity) continue;
        found[(i64)query * capacity + at] = row;
        intervals[(i64)query * capacity + at] = interval_for(total, slacks[query], relative, -shift, p);
      }
    }
  };

  if (!PRUNED) {
    for (int t = blockIdx.y; t < n_tiles; t += gridDim.y) screen(tiles[t]);
    return;
  }
  // A run of the visiting order is spread evenly over the rows, and so is what is left of it.
  const int share = (n_tiles + gridDim.y - 1) / gridDim.y, stop = min(n_tiles, (int)(blockIdx.y + 1) * share);
  for (int start = blockIdx.y * share; start < stop; start += THREADS) {
    __syncthreads();
    if (threadIdx.x == 0) n_near = 0;
    __syncthreads();
    if (start + threadIdx.x < stop) {
      const int tile = tiles[start + threadIdx.x];
      const Box box = boxes[tile];
      bool wanted = false;
      for (int slot = 0; slot < QUERIES && !wanted; slot++) wanted = box.meets(reached[slot]);
      if (wanted) near[atomicAdd(&n_near, 1)] = tile;
    }
    __syncthreads();
    for (int i = 0; i < n_near; i++) screen(near[i]);
  }
}
