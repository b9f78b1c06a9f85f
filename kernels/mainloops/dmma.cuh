// Sums fp64 on the tensor cores, with warp-level MMAs.
#pragma once
#include "mainloops/synchronous.cuh"
#include "ptx/mma.cuh"

INLINE void multiply_stage(Sums& sums, const Pipeline& stage, u32 first_row) {
  ROLLED for (u32 step = 0; step < TILE_K / 8; ++step) {
    // Any order of K serves if both factors use it. This one is a 16-byte load a lane, free of bank conflicts.
    const u32 k = step / 2 * 16 + step % 2 * 2 + lane() % 4 * 4;
    double a[BANDS][4];
    UNROLL for (int band = 0; band < BANDS; ++band)
      UNROLL for (int half = 0; half < 2; ++half) {
        const auto pair = TileA::read<2>(stage.a(), first_row + 64 * band + fragment_row(2 * half), k);
        a[band][half] = pair.at[0], a[band][2 + half] = pair.at[1];
      }
    UNROLL for (int column = 0; column < TILE_N; column += 8) {
      const auto b = TileB::read<2>(stage.b(), column + lane() / 4, k);
      UNROLL for (int band = 0; band < BANDS; ++band) dmma(&sums.at[band][column / 2], a[band], b.at);
    }
  }
}
