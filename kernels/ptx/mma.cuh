// Tensor-core instructions.
#pragma once
#include "ptx/shared.cuh"

#ifdef WGMMA_INSTRUCTION
// sums (+)= a[64, 32 bytes of K] x b[TILE_N, the same K], asynchronously. The builder spells out the register list.
INLINE void wgmma(Sum (&sums)[TILE_N / 2], u64 a, u64 b, bool accumulate) {
  asm volatile(WGMMA_INSTRUCTION : WGMMA_SUMS(sums) : "l"(a), "l"(b), "r"(u32(accumulate)));
}
#endif

INLINE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

INLINE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING> INLINE void wgmma_wait() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory"); }

// Keeps the compiler from moving a use of this register across a wgmma_wait.
INLINE void pin(float& sum) { asm volatile("" : "+f"(sum)::"memory"); }
INLINE void pin(int& sum) { asm volatile("" : "+r"(sum)::"memory"); }

// sums[16, 8] += a[16, 16] x b[16, 8] in fp64, by one warp, in the fragments of mma.m16n8k16.
INLINE void dmma(double* sums, const double (&a)[8], const double (&b)[4]) {
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f64.f64.f64.f64 {%0, %1, %2, %3}, {%4, %5, %6, %7, %8, %9, %10, %11},"
               " {%12, %13, %14, %15}, {%0, %1, %2, %3};"
               : "+d"(sums[0]), "+d"(sums[1]), "+d"(sums[2]), "+d"(sums[3])
               : "d"(a[0]), "d"(a[1]), "d"(a[2]), "d"(a[3]), "d"(a[4]), "d"(a[5]), "d"(a[6]), "d"(a[7]),
                 "d"(b[0]), "d"(b[1]), "d"(b[2]), "d"(b[3]));
}
