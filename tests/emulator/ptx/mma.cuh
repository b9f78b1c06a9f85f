#pragma once
#include "ptx/shared.cuh"

enum class MmaType { BF16, FP16, TF32, E4M3, E5M2, S8 };
struct Wgmma { void* sums; u64 a, b; int n; MmaType type; bool a_k_major, b_k_major, accumulate; };

void issue_wgmma(const Wgmma& instruction);
void finish_wgmmas(u32 pending);
void wgmma_fence();
void wgmma_commit();
void dmma(double* sums, const double (&a)[8], const double (&b)[4]);

template <int PENDING> void wgmma_wait() { finish_wgmmas(PENDING); }
template <class T> void pin(T&) {}

#ifdef WGMMA_INSTRUCTION
inline void wgmma(Sum (&sums)[TILE_N / 2], u64 a, u64 b, bool accumulate) {
  static_assert(sizeof(Factor) == 2 || (A_K_MAJOR && B_K_MAJOR), "wgmma transposes only 16-bit types");
  using enum MmaType;
  constexpr MmaType TYPE = same_type<Factor, bf16> ? BF16 : same_type<Factor, fp16> ? FP16 : same_type<Factor, fp32> ? TF32
                           : same_type<Factor, e4m3> ? E4M3 : same_type<Factor, e5m2> ? E5M2 : S8;
  issue_wgmma({sums, a, b, TILE_N, TYPE, A_K_MAJOR, B_K_MAJOR, accumulate});
}
#endif
