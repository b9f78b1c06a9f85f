// Sums in fp64 on the tensor cores, with warp-level MMAs. They match the fp32 units' peak and come nearer to it, so
// they serve true fp32 too: its products are exact in fp64, and the sum is rounded to fp32 once.
#pragma once
#include "mainloops/synchronous.cuh"
#include "ptx/mma.cuh"

struct Mainloop : Synchronous<Mainloop, double> {
  static constexpr int RUN = 16 / sizeof(Factor);

  INLINE void add_stage(const Pipeline& stage, u32 first_row) {
    ROLLED for (u32 step = 0; step < TILE_K / (4 * RUN); ++step) {
      // Any order of K serves if both factors use it. This one is a 16-byte load a lane, free of bank conflicts.
      const u32 k = (step / 2 * 8 + step % 2 + lane() % 4 * 2) * RUN;
      Packed<double, RUN> a[BANDS][2];
      read_rows(a, stage, first_row, k);
      UNROLL for (int column = 0; column < TILE_N; column += 8) {
        const auto b = TileB::read<double, RUN>(stage.b(), lane() / 4, column, k);
        UNROLL for (int i = 0; i < RUN; i += 2)
          UNROLL for (int band = 0; band < BANDS; ++band) {
            const auto &upper = a[band][0], &lower = a[band][1];
            dmma(&running[band][column / 2], {upper.at[i], lower.at[i], upper.at[i + 1], lower.at[i + 1]}, {b.at[i], b.at[i + 1]});
          }
      }
    }
  }
};
