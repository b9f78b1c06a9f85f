// fp8 tensor cores sum with about 14 bits. So each 128 of K is summed there, then scaled and added in true fp32.
#pragma once
#include "loaders/block_scales.cuh"
#include "mainloops/descriptor.cuh"

// This thread's scales for one band and one block of K.
struct BandScales {
  static constexpr int COLUMNS = SWAP ? TILE_N / 4 : TILE_N / SEGMENT_N;
  float rows[2], columns[COLUMNS];

  INLINE BandScales(const Pipeline& stage, int block, u32 first_row) {
    if constexpr (!BLOCK_SCALED) return;
    UNROLL for (int half = 0; half < 2; ++half) rows[half] = FactorScales<TileA>::read(stage, block, first_row + (SWAP ? 0 : fragment_row(2 * half)));
    UNROLL for (int i = 0; i < COLUMNS; ++i) columns[i] = FactorScales<TileB>::read(stage, block, SWAP ? fragment_column(i / 2 * 4 + i % 2) : i * SEGMENT_N);
  }

  INLINE float of(int i) const { return BLOCK_SCALED ? rows[i / 2 % 2] * columns[SWAP ? i / 4 * 2 + i % 2 : 2 * i / SEGMENT_N] : 1.0f; }
};

struct Mainloop {
  // Left alone, two warpgroups run in step, and the tensor cores idle while both add. In turns, one sums meanwhile.
  static constexpr bool IN_TURNS = TEAM == 2 && TILE_N >= 64;

  template <class Callback> static INLINE void multiply(Sums& sums, Pipeline& stage, Consumer consumer, const Work& work, Callback issued) {
    sums = {};
    ROLLED for (int k_tile = work.k_begin; k_tile < work.k_end; ++k_tile, stage.advance()) {
      const Descriptor<TileA> a(stage.a(), consumer.first_row());
      const Descriptor<TileB> b(stage.b(), 0);
      stage.wait();
      UNROLL for (int block = 0; block < TILE_K; block += SCALE_BLOCK)
        UNROLL for (int band = 0; band < BANDS; ++band) {
          float part[BAND_SUMS];
          const BandScales scales(stage, block / SCALE_BLOCK, consumer.first_row() + 64 * band);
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
