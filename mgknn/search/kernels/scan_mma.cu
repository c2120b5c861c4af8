// The tensor-core screen for sm_80 and later, on mma.sync. It reads the same layout as
// scan_wgmma.cu and takes the same arguments. Each of 8 warps scores 32 queries against a tile.
// Defines: QUERY_BLOCK, INTEGERS, STEPS (32-byte steps in a row), STAGES, RESIDENT (the queries stay in
// registers; otherwise each stage brings its chunk of them), GROUPED, and perhaps MASKED.
#include "epilogue.cuh"

constexpr int CHUNKS = (STEPS + 3) / 4, THREADS = 256;
constexpr int QUERY_BYTES = QUERY_BLOCK * 128, ROW_BYTES = TILE * 128;  // of one chunk
// A stage has DEPTH chunks of HEIGHT rows. Long queries leave registers for only half a tile's products.
constexpr int DEPTH = RESIDENT ? CHUNKS : 1, HEIGHT = DEPTH > 2 ? TILE / 2 : TILE, PIECE_BYTES = HEIGHT * 128;
constexpr int STAGE_BYTES = DEPTH * PIECE_BYTES + (RESIDENT ? 0 : QUERY_BYTES);
static_assert(QUERY_BLOCK == THREADS && TILE == 128, "two 16 x 128 products a warp");
static_assert(STAGES >= 2 && STAGES * STAGE_BYTES <= 99 * 1024, "the shared memory of sm_86, sm_89 and sm_120");

template <int BYTES>
DEVICE void copy(u32 to, const char* from) {
#pragma unroll
  for (int start = 0; start < BYTES; start += 16 * THREADS) {
    const int at = start + 16 * threadIdx.x;
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to + at), "l"(from + at) : "memory");
  }
}

// Where a vector's 16-byte unit is within a chunk; pack.cuh swizzled them.
DEVICE u32 unit_at(int vector, int unit) { return vector * 128 + ((unit ^ (vector & 7)) << 4); }

// Four 8 x 8 matrices. Each lane gives the address of one of their 32 rows.
DEVICE void load(u32 (&m)[4], u32 address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3]) : "r"(address) : "memory");
}

#if PACKED
#define SHAPE "m16n8k256.row.col.s32.b1.b1.s32.and.popc"
#elif INTEGERS
#define SHAPE "m16n8k32.row.col.s32.s8.s8.s32"
#else
#define SHAPE "m16n8k16.row.col.f32.f16.f16.f32"
#endif

// a[at .. at + 3] += 16 queries x 8 rows over 32 bytes of each.
DEVICE void multiply(Product (&a)[HEIGHT / 2], int at, const u32 (&q)[4], u32 x0, u32 x1) {
  asm volatile("mma.sync.aligned." SHAPE " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
               : PRODUCT(a[at]), PRODUCT(a[at + 1]), PRODUCT(a[at + 2]), PRODUCT(a[at + 3])
               : "r"(q[0]), "r"(q[1]), "r"(q[2]), "r"(q[3]), "r"(x0), "r"(x1));
}

KERNEL __launch_bounds__(THREADS, 1) void scan_mma(
    const char* queries, const float4* query_facts, const float* offsets,
    const char* rows, const float4* tile_facts, const int* groups, const int* tiles, int n_tiles,
    const float* thresholds, int* counts, int* found, float2* intervals, int capacity, const u32* mask) {
  extern __shared__ __align__(128) char shared[];
  const u32 base = (u32)__cvta_generic_to_shared(shared);
  const int lane = threadIdx.x % 32, first = threadIdx.x - lane;  // the warp's first query in the block
  const char* block = queries + (i64)blockIdx.x * CHUNKS * QUERY_BYTES;
  if (!__syncthreads_or(thresholds[blockIdx.x * QUERY_BLOCK + threadIdx.x] < INF)) return;

  // The copies run STAGES - 1 stages ahead, and the lookup of their tile one tile ahead of that.
  const auto tile_at = [&](int t) { return t < n_tiles ? tiles[t] : -1; };
  int fed_t = blockIdx.y, fed_row = 0, fed_chunk = 0, fed_stage = 0;
  int fed_tile = tile_at(fed_t), next_tile = tile_at(fed_t + gridDim.y);
  const auto feed = [&] {
    if (fed_tile >= 0) {
      const u32 slot = base + fed_stage * STAGE_BYTES;
#pragma unroll
      for (int c = 0; c < DEPTH; c++)
        copy<PIECE_BYTES>(slot + c * PIECE_BYTES, rows + ((i64)fed_tile * CHUNKS + fed_chunk + c) * ROW_BYTES + fed_row * 128);
      const i64 chunk = query_block_for(fed_tile, groups) * CHUNKS + fed_chunk;
      if (!RESIDENT) copy<QUERY_BYTES>(slot + ROW_BYTES, queries + chunk * QUERY_BYTES);
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
    fed_stage = (fed_stage + 1) % STAGES;
    if ((fed_chunk += DEPTH) == CHUNKS) fed_chunk = 0, fed_row += HEIGHT;
    if (fed_row == TILE) fed_row = 0, fed_t += gridDim.y, fed_tile = next_tile, next_tile = tile_at(fed_t + gridDim.y);
  };
  // Past the barrier the next stage has landed, and every warp is done with the slot that is refilled.
  const auto advance = [&] {
    asm volatile("cp.async.wait_group %0; barrier.sync 0;" ::"n"(STAGES - 2) : "memory");
    feed();
  };
  for (int s = 0; s < STAGES - 1; s++) feed();

  const int query = blockIdx.x * QUERY_BLOCK + first + lane / 4;  // and 8, 16 and 24 further on
  float threshold[2][2];
  QueryFacts facts[2];
  u32 kept[RESIDENT ? STEPS : 1][2][4];
#pragma unroll
  for (int m = 0; m < 2; m++) {
#pragma unroll
    for (int h = 0; h < 2; h++) threshold[m][h] = thresholds[query + 16 * m + 8 * h];
    if (!GROUPED) facts[m].load(query_facts, offsets, query + 16 * m);
#pragma unroll
    for (int step = 0; step < (RESIDENT ? STEPS : 0); step++)
#pragma unroll
      for (int i = 0; i < 4; i++) {
        const u32 unit = unit_at(first + 16 * m + 8 * (i % 2) + lane / 4, 2 * (step % 4) + i / 2);
        kept[step][m][i] = *(const u32*)(block + step / 4 * QUERY_BYTES + unit + 4 * (lane % 4));
      }
  }

  // Two warps share a tensor core. If the products take long, one of them has its epilogue after
  // the barrier, while the other multiplies.
  const bool late = DEPTH > 2 && first >= THREADS / 2;
  int stage = 0;
  advance();
  for (int t = blockIdx.y; t < n_tiles; t += gridDim.y) {
    const int tile = tiles[t];
    const float4 tile_fact = tile_facts[tile];
    const u32 passing = passing_in(tile, mask);
#pragma unroll
    for (int m = 0; m < (GROUPED ? 2 : 0); m++)
      facts[m].load(query_facts, offsets, query_block_for(tile, groups) * QUERY_BLOCK + query % QUERY_BLOCK + 16 * m);
#pragma unroll 1
    for (int row = 0; row < TILE; row += HEIGHT) {
      Product a[2][HEIGHT / 2] = {};
#pragma unroll 1
      for (int c = 0; c < CHUNKS; c += DEPTH, stage = (stage + 1) % STAGES) {
        if (c) advance();
        const u32 slot = base + stage * STAGE_BYTES;
#pragma unroll
        for (int step = 0; step < 4 * DEPTH; step++) {
          if (4 * c + step >= STEPS) break;
          u32 q[2][4], x[4];
#pragma unroll
          for (int m = 0; m < 2; m++) {
            if (!RESIDENT) load(q[m], slot + ROW_BYTES + unit_at(first + 16 * m + lane % 16, 2 * step + lane / 16));
#pragma unroll
            for (int i = 0; i < (RESIDENT ? 4 : 0); i++) q[m][i] = kept[step][m][i];
          }
          const u32 piece = slot + step / 4 * PIECE_BYTES;
#pragma unroll
          for (int pair = 0; pair < HEIGHT / 16; pair++) {
            load(x, piece + 16 * pair * 128 + unit_at(8 * (lane / 16) + lane % 8, 2 * (step % 4) + lane / 8 % 2));
#pragma unroll
            for (int m = 0; m < 2; m++) {
              multiply(a[m], 8 * pair, q[m], x[0], x[1]);
              multiply(a[m], 8 * pair + 4, q[m], x[2], x[3]);
            }
          }
        }
      }
      if (late) advance();
#pragma unroll
      for (int m = 0; m < 2; m++)
        epilogue(a[m], query + 16 * m, threshold[m], facts[m], tile * TILE + row, tile_fact,
                 MASKED ? passing >> row / 4 : passing, counts, found, intervals, capacity);
      if (!late) advance();
    }
  }
}
