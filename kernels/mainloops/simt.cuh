// Sums with ordinary multiply-adds: true fp32, and any type in a layout that the tensor cores cannot read.
#pragma once
#include "mainloops/synchronous.cuh"

INLINE void multiply_stage(Sums& sums, const Pipeline& stage, u32 first_row) {
  constexpr int RUN = lesser<int>(4, 16 / sizeof(Factor));
  ROLLED for (u32 k = 0; k < TILE_K; k += RUN) {
    Packed<Sum, RUN> a[BANDS][2];
    UNROLL for (int band = 0; band < BANDS; ++band)
      UNROLL for (int half = 0; half < 2; ++half)
        a[band][half] = TileA::read<RUN>(stage.a(), first_row + 64 * band + fragment_row(2 * half), k);
    UNROLL for (int column = 0; column < TILE_N / 4; ++column) {
      const int i = column / 2 * 4 + column % 2;
      const auto b = TileB::read<RUN>(stage.b(), fragment_column(i), k);
      UNROLL for (int step = 0; step < RUN; ++step)
        UNROLL for (int band = 0; band < BANDS; ++band)
          UNROLL for (int half = 0; half < 2; ++half) sums.at[band][i + 2 * half] += a[band][half].at[step] * b.at[step];
    }
  }
}
