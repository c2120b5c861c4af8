// What both tensor-core screens do with a warp's products of 16 queries and one tile: append the
// rows that the bound cannot exclude. wgmma and mma.sync lay the products out alike.
// Defines: INTEGERS, GROUPED (tiles have centres of their own), and perhaps MASKED, or PACKED and METRIC.
#pragma once
#include "common.cuh"
#if PACKED
#include "bit_scores.cuh"
#endif

// Products of int8 vectors, and of bits, are exact integers.
#if INTEGERS
typedef int Product;
#define PRODUCT "+r"
#else
typedef float Product;
#define PRODUCT "+f"
#endif

DEVICE int larger(int a, int b) { return max(a, b); }
DEVICE float larger(float a, float b) { return fmaxf(a, b); }
DEVICE float down(Product product) { return INTEGERS ? __int2float_rd(product) : product; }
DEVICE float up(Product product) { return INTEGERS ? __int2float_ru(product) : product; }
DEVICE Product least_from(float value) { return INTEGERS ? (Product)__float2int_ru(value) : (Product)value; }

// For each of two queries, a thread holds a group of eight products for every 32 rows.
DEVICE int accumulator(int query, int group, int i) { return 16 * group + 4 * (i / 2) + 2 * query + i % 2; }
DEVICE int row_in_tile(int group, int i) { return 32 * group + 8 * (i / 2) + 2 * (threadIdx.x % 4) + i % 2; }

// How far a product can be from the truth; pack_queries.cu and pack_rows.cu give the facts.
DEVICE float error_bound(float4 query, float4 tile) {
  return __fmaf_ru(query.x, tile.x, __fmaf_ru(query.y, tile.y, query.z));
}

// At most value / unit, or too near zero for a product to lie between. For fp16, units are powers of two.
DEVICE float in_units(float value, float unit) {
  if (!INTEGERS) return __fmul_rd(value, __int_as_float(0x7F000000 - __float_as_int(unit)));
  return value * reciprocal(unit) * (value > 0 ? 1 - 0x1p-21f : 1 + 0x1p-21f);
}

// What pack_queries.cu says of a thread's two queries, which are 8 places apart.
struct QueryFacts {
  float4 bound[2];
  float offset[2];

  DEVICE void load(const float4* facts, const float* offsets, i64 place) {
#pragma unroll
    for (int h = 0; h < 2; h++) bound[h] = facts[place + 8 * h], offset[h] = GROUPED ? offsets[place + 8 * h] : 0;
  }
};

// Where the block's queries are, among all the blocks that are packed, for that tile's centre.
DEVICE i64 query_block_for(int tile, const int* groups) {
  return (GROUPED ? __ldg(groups + tile) * gridDim.x : 0) + blockIdx.x;
}

// Bit 8 * group + i says whether the thread's row (group, i) passes; order_mask.cu lays them out.
// It is fetched while the tile is multiplied: if the nearest rows are masked, most tiles need it.
DEVICE u32 passing_in(int tile, const u32* mask) { return MASKED ? __ldg(mask + 4 * tile + threadIdx.x % 4) : ~0u; }

// The thread's queries are `query` and `query + 8`. The products are of a tile's rows from
// `first_row` on, and `passing` starts with their bits.
template <int PRODUCTS>
DEVICE void epilogue(const Product (&a)[PRODUCTS], int query, const float (&threshold)[2], const QueryFacts& facts,
                     int first_row, float4 tile_fact, u32 passing,
                     int* counts, int* found, float2* intervals, int capacity) {
  constexpr int GROUPS = PRODUCTS / 16;
  static_assert(GROUPS == 2 || GROUPS == 4, "half a tile, or all of it");
  // The least product that could reach the threshold, given the tile's least bias.
  Product cut[2], best[2][GROUPS];
  bool any = false;
#pragma unroll
  for (int h = 0; h < 2; h++) {
    const float wanted = GROUPED ? __fsub_rd(threshold[h], facts.offset[h]) : threshold[h];
    const float least = __fsub_rd(__fadd_rd(wanted, tile_fact.z), error_bound(facts.bound[h], tile_fact));
    cut[h] = least_from(in_units(least, facts.bound[h].w * tile_fact.w));
#pragma unroll
    for (int g = 0; g < GROUPS; g++) {
      best[h][g] = a[accumulator(h, g, 0)];
#pragma unroll
      for (int i = 1; i < 8; i++) best[h][g] = larger(best[h][g], a[accumulator(h, g, i)]);
    }
    const Product largest = larger(larger(best[h][0], best[h][1]), larger(best[h][GROUPS - 2], best[h][GROUPS - 1]));
#if PACKED
    cut[h] = least_shared(threshold[h], largest, facts.bound[h], tile_fact);
    __syncwarp();
#endif
    any |= largest >= cut[h];
  }
  if (!any || !passing) return;
  const auto masked = [=](int group, int i) { return !(passing & 1u << (8 * group + i)); };

  // Reserve room with one atomic a query, so that a warp waits for memory once, not once a row.
  int at[2];
#pragma unroll
  for (int h = 0; h < 2; h++) {
    int hits = 0;
#pragma unroll
    for (int g = 0; g < GROUPS; g++) {
      if (best[h][g] < cut[h]) continue;
#pragma unroll
      for (int i = 0; i < 8; i++) hits += a[accumulator(h, g, i)] >= cut[h] && !masked(g, i);
    }
    at[h] = hits ? atomicAdd(counts + query + 8 * h, hits) : MASKED ? capacity : 0;
  }
#pragma unroll
  for (int h = 0; h < 2; h++) {
    if (MASKED && at[h] >= capacity) continue;
#if PACKED
    const auto interval = [&](int both) {
      return make_float2(lowest_score(both, facts.bound[h], tile_fact), highest_score(both, facts.bound[h], tile_fact));
    };
#else
    const float error = error_bound(facts.bound[h], tile_fact), unit = facts.bound[h].w * tile_fact.w;
    const float less = GROUPED ? __fsub_rd(facts.offset[h], error) : -error;
    const float more = GROUPED ? __fadd_ru(facts.offset[h], error) : error;
    const auto interval = [=](Product product) {
      return make_float2(__fmaf_rd(down(product), unit, less), __fmaf_ru(up(product), unit, more));
    };
#endif
    const i64 list = (i64)(query + 8 * h) * capacity;
#pragma unroll
    for (int g = 0; g < GROUPS; g++) {
      if (best[h][g] < cut[h]) continue;
#pragma unroll
      for (int i = 0; i < 8; i++) {
        const Product product = a[accumulator(h, g, i)];
        if (product < cut[h] || masked(g, i) || at[h] >= capacity) continue;
        found[list + at[h]] = first_row + row_in_tile(g, i);
        intervals[list + at[h]++] = interval(product);
      }
    }
  }
}
