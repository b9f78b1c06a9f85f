// fp8 tensor cores sum with about 14 bits. So each 128 of K is summed there, then scaled and added in true fp32.
#pragma once
#include "loaders/block_scales.cuh"
#include "mainloops/descriptor.cuh"

struct Mainloop {
  // Left alone, two warpgroups run in step, and the tensor cores idle while both scale. In turns, one sums meanwhile.
  // Where they only add, the turns cost more than they save.
  static constexpr bool IN_TURNS = BLOCK_SCALED && TEAM == 2 && TILE_N >= 64;

  template <class Callback> static INLINE void multiply(Sums& sums, Pipeline& stage, Consumer consumer, const Product&, const Work& work, Callback issued) {
    sums = {};
    ROLLED for (int k_tile = work.k_begin; k_tile < work.k_end; ++k_tile, stage.advance()) {
      const Descriptor<TileA> a(stage.a(), consumer.first_row());
      const Descriptor<TileB> b(stage.b(), 0);
      stage.wait<true>();
      UNROLL for (int block = 0; block < TILE_K; block += SCALE_BLOCK)
        UNROLL for (int band = 0; band < BANDS; ++band) {
          float part[BAND_SUMS];
          const BandScales scales(stage, block / SCALE_BLOCK, consumer.first_row() + 64 * band, 0);
          if constexpr (IN_TURNS) consumer.await_turn();
          wgmma_fence();
          UNROLL for (int k = 0; k < SCALE_BLOCK; k += MMA_K) wgmma(part, a.at(64 * band, block + k), b.at(0, block + k), k);
          wgmma_commit();
          if constexpr (IN_TURNS) consumer.pass_turn();
          wgmma_wait<0>();
          UNROLL for (float& sum : part) pin(sum);
          if (band == BANDS - 1 && block == TILE_K - SCALE_BLOCK) stage.release();
          UNROLL for (int i = 0; i < BAND_SUMS; ++i) sums.at[band][i] += part[i] * scales.of(i);
        }
    }
    issued();
  }
};
