// A stage's block scales, copied to shared memory by the loader's warp. Their strides are arbitrary, so not by TMA.
#pragma once
#include "loaders/factor_tile.cuh"
#include "ring.cuh"

constexpr int SCALE_BLOCK = 128;

// Activations have one scale a row. Weights have one for 128 rows, and each GRAIN rows of a tile lie in one such block.
template <class Tile> struct FactorScales {
  static constexpr bool WEIGHTS = Tile::IS_A == SWAP;
  static constexpr int GRAIN = !WEIGHTS ? 1 : Tile::IS_A ? 64 : Tile::SEGMENT, COUNT = Tile::ROWS / GRAIN;
  // Scales that a lane copies at once. A group's rows start anywhere, so they are not aligned.
  static constexpr int RUN = SCALES_TRANSPOSED && !WEIGHTS && !RAGGED_M && !RAGGED_N ? 4 : 1;

  static INLINE u32 offset(const Pipeline& stage, int block, u32 row) {
    const u32 place = block * (TILE_M + TILE_N) + (Tile::IS_A ? 0 : TILE_M) + row / GRAIN;
    return SCALES + stage.slot * STAGE_SCALE_BYTES + place * sizeof(float);
  }

  static INLINE float read(const Pipeline& stage, int block, u32 row) { return shared<float>(offset(stage, block, row)); }

  static INLINE void load(const Product& product, const Work& work, int k, const Pipeline& stage) {
    const Tensor& scales = Tile::IS_A ? product.scales_a : product.scales_b;
    const int outputs = Tile::IS_A ? product.m : product.n;
    const float* start = static_cast<const float*>(scales.pointer) + work.batch * scales.stride_batch;
    UNROLL for (int first = 0; first < COUNT; first += 32 * RUN) {
      const int row = (first + lane() * RUN) * GRAIN, source = Tile::source_row(Tile::IS_A ? work.m : work.n, row, outputs);
      if (row >= Tile::ROWS) continue;
      const int existing = work.blank ? 0 : lesser(greater((outputs << Tile::IS_GATED) - source, 0), RUN);
      const float* first_block = start + (RUN > 1 ? source : (WEIGHTS ? source / SCALE_BLOCK : source) * scales.stride_m);
      UNROLL for (int block = 0; block < TILE_K / SCALE_BLOCK; ++block) {
        const u32 at = k + block * SCALE_BLOCK;
        copy_async<4 * RUN>(offset(stage, block, row), first_block + at / SCALE_BLOCK * scales.stride_n, at < u32(product.k) ? 4 * existing : 0);
      }
    }
  }
};

// By the whole warp, each lane of which arrives at the stage's barrier once its copies have landed.
INLINE void load_block_scales(const Product& product, const Work& work, int k, const Pipeline& stage) {
  FactorScales<TileA>::load(product, work, k, stage);
  FactorScales<TileB>::load(product, work, k, stage);
  mbarrier_arrive_after_copies(stage.full_barrier());
}
