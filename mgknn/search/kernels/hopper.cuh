// Hopper's asynchronous barriers, bulk copies and warpgroup matrix product. Needs sm_90a.
#pragma once
#include "epilogue.cuh"

DEVICE void barrier_init(u32 barrier, u32 arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

DEVICE void barrier_wait(u32 barrier, u32 phase) {
  asm volatile("{.reg .pred p; W: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra W;}"
               ::"r"(barrier), "r"(phase) : "memory");
}

DEVICE void barrier_arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

DEVICE void barrier_expect(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

DEVICE void bulk_copy(u32 to, const char* from, u32 bytes, u32 barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               ::"r"(to), "l"(from), "r"(bytes), "r"(barrier) : "memory");
}

// An operand at a shared address: 128-byte swizzle, groups of eight vectors 1024 bytes apart.
DEVICE u64 operand(u32 address) {
  return ((address & 0x3FFFF) >> 4) | (1ull << 16) | (64ull << 32) | (1ull << 62);
}

#if PACKED
#define SHAPE "m64n128k256.s32.b1.b1.and.popc"
#define OPTIONS ""
#elif INTEGERS
#define SHAPE "m64n128k32.s32.s8.s8"
#define OPTIONS ""
#else
#define SHAPE "m64n128k16.f32.f16.f16"
#define OPTIONS ", 1, 1, 0, 0"
#endif
#define EIGHT(i) PRODUCT(a[i]), PRODUCT(a[i + 1]), PRODUCT(a[i + 2]), PRODUCT(a[i + 3]), \
                 PRODUCT(a[i + 4]), PRODUCT(a[i + 5]), PRODUCT(a[i + 6]), PRODUCT(a[i + 7])
#define ACCUMULATORS EIGHT(0), EIGHT(8), EIGHT(16), EIGHT(24), EIGHT(32), EIGHT(40), EIGHT(48), EIGHT(56)

// a = (add ? a : 0) + 64 queries x 128 rows over 32 bytes of each.
DEVICE void multiply(Product (&a)[64], u64 queries, u64 rows, int add) {
  asm volatile(
      "{.reg .pred p; setp.ne.b32 p, %66, 0; wgmma.mma_async.sync.aligned." SHAPE " "
      "{%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,"
      "%22,%23,%24,%25,%26,%27,%28,%29,%30,%31,%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,"
      "%42,%43,%44,%45,%46,%47,%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,"
      "%62,%63}, %64, %65, p" OPTIONS ";}"
      : ACCUMULATORS : "l"(queries), "l"(rows), "r"(add));
}

DEVICE void products_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void products_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
DEVICE void products_wait_for_previous() { asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory"); }
DEVICE void products_wait(Product (&a)[64]) { asm volatile("wgmma.wait_group.sync.aligned 0;" : ACCUMULATORS::"memory"); }
