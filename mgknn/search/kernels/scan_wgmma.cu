// The tensor-core screen for Hopper. A block scores 256 queries against tiles of 128 rows and
// appends the rows that the bound cannot exclude. No score matrix is written.
// Four warpgroups multiply, 64 queries each; one more feeds them through a ring of stages.
// Defines: QUERY_BLOCK, INTEGERS, STEPS (32-byte steps in a row), STAGES, RESIDENT (the queries stay in
// shared memory; otherwise each stage brings its chunk of them), GROUPED, and perhaps MASKED.
#include "epilogue.cuh"
#include "hopper.cuh"

constexpr int CHUNKS = (STEPS + 3) / 4;
constexpr int QUERY_BYTES = QUERY_BLOCK * 128, ROW_BYTES = TILE * 128;  // of one chunk
constexpr int STAGE_BYTES = RESIDENT ? ROW_BYTES : ROW_BYTES + QUERY_BYTES;
constexpr int RING_OFFSET = RESIDENT ? CHUNKS * QUERY_BYTES : 0;
constexpr int MATH_WARPS = 16, THREADS = 32 * MATH_WARPS + 128;
constexpr int UNROLL = CHUNKS <= 32 ? CHUNKS : 1;
static_assert(QUERY_BLOCK == 16 * MATH_WARPS && TILE == 128, "the shape of the wgmma instruction");
static_assert(!(GROUPED && RESIDENT), "a group brings its own queries");
static_assert(2048 + RING_OFFSET + STAGES * STAGE_BYTES <= 227 * 1024, "Hopper's shared memory");

struct Ring {
  u32 base, stage = 0, phase = 0;

  DEVICE u32 slot() const { return base + stage * STAGE_BYTES; }
  DEVICE u32 full(u32 s) const { return base + STAGES * STAGE_BYTES + 8 * s; }
  DEVICE u32 empty(u32 s) const { return full(STAGES + s); }
  DEVICE u32 queries_ready() const { return full(2 * STAGES); }
  DEVICE void advance() {
    if (++stage == STAGES) stage = 0, phase ^= 1;
  }
};

KERNEL __launch_bounds__(THREADS, 1) void scan_wgmma(
    const char* queries, const float4* query_facts, const float* offsets,
    const char* rows, const float4* tile_facts, const int* groups, const int* tiles, int n_tiles,
    const float* thresholds, int* counts, int* found, float2* intervals, int capacity, const u32* mask) {
  extern __shared__ char shared[];
  const u32 base = ((u32)__cvta_generic_to_shared(shared) + 1023) & ~1023u;
  Ring ring{base + RING_OFFSET};
  const int warpgroup = __shfl_sync(~0u, threadIdx.x / 128, 0);
  const int lane = threadIdx.x % 32;

  // Warpgroups after the last open list have nothing to do.
  const bool open = threadIdx.x < QUERY_BLOCK && thresholds[blockIdx.x * QUERY_BLOCK + threadIdx.x] < INF;
  int busy = 0;
  while (__syncthreads_or(open && threadIdx.x >= 64 * busy)) busy++;
  if (!busy) return;
  if (threadIdx.x == 0) {
    for (int s = 0; s < STAGES; s++) {
      barrier_init(ring.full(s), 1);
      barrier_init(ring.empty(s), 4 * busy);
    }
    barrier_init(ring.queries_ready(), 1);
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  }
  __syncthreads();

  // One thread of the last warpgroup keeps the ring full, and its registers go to the others.
  if (warpgroup == MATH_WARPS / 4) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 32;");
    if (threadIdx.x % 128) return;
    if (RESIDENT) {
      barrier_expect(ring.queries_ready(), CHUNKS * QUERY_BYTES);
      bulk_copy(base, queries + (i64)blockIdx.x * CHUNKS * QUERY_BYTES, CHUNKS * QUERY_BYTES, ring.queries_ready());
    }
    for (int t = blockIdx.y; t < n_tiles; t += gridDim.y) {
      const char* tile = rows + (i64)tiles[t] * CHUNKS * ROW_BYTES;
      const char* block = queries + query_block_for(tiles[t], groups) * CHUNKS * QUERY_BYTES;
      for (int c = 0; c < CHUNKS; c++, ring.advance()) {
        const u32 full = ring.full(ring.stage);
        barrier_wait(ring.empty(ring.stage), ring.phase ^ 1);
        barrier_expect(full, RESIDENT ? ROW_BYTES : ROW_BYTES + busy * 64 * 128);
        bulk_copy(ring.slot(), tile + c * ROW_BYTES, ROW_BYTES, full);
        if (!RESIDENT) bulk_copy(ring.slot() + ROW_BYTES, block + c * QUERY_BYTES, busy * 64 * 128, full);
      }
    }
    return;
  }

  asm volatile("setmaxnreg.inc.sync.aligned.u32 112;");
  if (warpgroup >= busy) return;
  const int query = blockIdx.x * QUERY_BLOCK + threadIdx.x / 32 * 16 + lane / 4;  // and query + 8
  const float threshold[2] = {thresholds[query], thresholds[query + 8]};
  QueryFacts facts;
  if (!GROUPED) facts.load(query_facts, offsets, query);
  if (RESIDENT) barrier_wait(ring.queries_ready(), 0);
  Product a[64];
  int next_tile = tiles[blockIdx.y];
  for (int t = blockIdx.y; t < n_tiles; t += gridDim.y) {
    const int tile = next_tile;
    if (t + gridDim.y < n_tiles) next_tile = tiles[t + gridDim.y];
    const float4 tile_fact = tile_facts[tile];
    const u32 passing = passing_in(tile, mask);
    if (GROUPED) facts.load(query_facts, offsets, query_block_for(tile, groups) * QUERY_BLOCK + query % QUERY_BLOCK);

    // Multiply chunk by chunk, handing each stage back once its products are done.
    u32 previous = 0;
#pragma unroll UNROLL
    for (int c = 0; c < CHUNKS; c++) {
      barrier_wait(ring.full(ring.stage), ring.phase);
      __syncwarp();
      const u64 q = operand((RESIDENT ? base + c * QUERY_BYTES : ring.slot() + ROW_BYTES) + warpgroup * 64 * 128);
      const u64 x = operand(ring.slot());
      products_begin();
#pragma unroll
      for (int step = 0; step < 4; step++)
        if (UNROLL < CHUNKS || 4 * c + step < STEPS) multiply(a, q + 2 * step, x + 2 * step, c | step);
      products_commit();
      products_wait_for_previous();
      if (c && lane == 0) barrier_arrive(ring.empty(previous));
      previous = ring.stage;
      ring.advance();
    }
    __syncwarp();
    products_wait(a);
    if (lane == 0) barrier_arrive(ring.empty(previous));
    epilogue(a, query, threshold, facts, tile * TILE, tile_fact, passing, counts, found, intervals, capacity);
  }
}
