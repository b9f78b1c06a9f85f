// Sums with ordinary multiply-adds: true fp32, and any type in a layout that the tensor cores cannot read.
#pragma once
#include "mainloops/synchronous.cuh"

struct Mainloop : Synchronous<Mainloop, Sum> {
  static constexpr int RUN = lesser<int>(4, 16 / sizeof(Factor));

  INLINE void add_stage(const Pipeline& stage, u32 first_row) {
    ROLLED for (u32 k = 0; k < TILE_K; k += RUN) {
      Packed<Sum, RUN> a[BANDS][2];
      read_rows(a, stage, first_row, k);
      UNROLL for (int column = 0; column < TILE_N / 4; ++column) {
        const auto b = TileB::read<Sum, RUN>(stage.b(), fragment_column(column % 2), column / 2 * 8, k);
        UNROLL for (int step = 0; step < RUN; ++step)
          UNROLL for (int band = 0; band < BANDS; ++band)
            UNROLL for (int half = 0; half < 2; ++half) running[band][column / 2 * 4 + column % 2 + 2 * half] += a[band][half].at[step] * b.at[step];
      }
    }
  }
};
