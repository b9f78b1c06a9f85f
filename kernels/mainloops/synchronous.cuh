// What the mainloops that read their operands into registers share. Each defines add_stage.
#pragma once
#include "loaders/factor_tile.cuh"
#include "ptx/tma.cuh"
#include "ring.cuh"

template <class Self, class Running> struct Synchronous {
  static constexpr bool IN_TURNS = false;
  Running running[BANDS][BAND_SUMS];

  // This thread's two rows of each band.
  template <int RUN> static INLINE void read_rows(Packed<Running, RUN> (&a)[BANDS][2], const Pipeline& stage, u32 first_row, u32 k) {
    UNROLL for (int band = 0; band < BANDS; ++band)
      UNROLL for (int half = 0; half < 2; ++half)
        a[band][half] = TileA::read<Running, RUN>(stage.a(), first_row + fragment_row(0), 64 * band + 8 * half, k);
  }

  template <class Callback> static INLINE void multiply(Sums& sums, Pipeline& stage, Consumer consumer, const Work& work, Callback issued) {
    Self self = {};
    ROLLED for (int k_tile = work.k_begin; k_tile < work.k_end; ++k_tile, stage.advance()) {
      stage.wait();
      self.add_stage(stage, consumer.first_row());
      fence_for_copy_engine();  // it must not overwrite what is still being read
      __syncwarp();
      stage.release();
    }
    issued();
    UNROLL for (int band = 0; band < BANDS; ++band)
      UNROLL for (int i = 0; i < BAND_SUMS; ++i) sums.at[band][i] = self.running[band][i];
  }
};
