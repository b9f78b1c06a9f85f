// fp8 tensor cores sum with about 14 bits. So each 128 of K is summed there, then scaled and added in true fp32.
#pragma once
#include "mainloops/descriptor.cuh"

constexpr int SCALE_BLOCK = 128;

// This thread's scales for one block of K. Activations have one a row, and weights one for 128 rows.
struct BlockScales {
  static constexpr int COLUMNS = SWAP ? TILE_N / 4 : TILE_N / SEGMENT_N;
  float rows[BANDS][2], columns[COLUMNS];

  template <bool WEIGHTS> static INLINE float read(const Tensor& scales, int row, int outputs, int batch, int k) {
    const int clamped = lesser(row, (outputs << (WEIGHTS && GATED)) - 1);
    const i64 offset = (WEIGHTS ? clamped / SCALE_BLOCK : clamped) * scales.stride_m + batch * scales.stride_batch;
    return static_cast<const float*>(scales.pointer)[offset + k / SCALE_BLOCK * scales.stride_n];
  }

  INLINE void load(Consumer consumer, const Product& product, const Work& work, int k) {
    if (!BLOCK_SCALED || work.blank || k < 0 || k >= product.k) return;
    UNROLL for (int band = 0; band < BANDS; ++band)
      UNROLL for (int half = 0; half < 2; ++half) {
        const int row = consumer.first_row() + 64 * band + (SWAP ? 0 : fragment_row(2 * half));
        rows[band][half] = read<SWAP>(product.scales_a, TileA::source_row(work.m, row, product.m), product.m, work.batch, k);
      }
    UNROLL for (int i = 0; i < COLUMNS; ++i) {
      const int column = SWAP ? fragment_column(i / 2 * 4 + i % 2) : i * SEGMENT_N;
      columns[i] = read<!SWAP>(product.scales_b, TileB::source_row(work.n, column, product.n), product.n, work.batch, k);
    }
  }

  INLINE float of(int band, int i) const {
    return BLOCK_SCALED ? rows[band][i / 2 % 2] * columns[SWAP ? i / 4 * 2 + i % 2 : 2 * i / SEGMENT_N] : 1.0f;
  }
};

template <class Callback>
INLINE void multiply(Sums& sums, Pipeline& stage, Consumer consumer, const Product& product, const Work& work, Callback issued) {
  sums = {};
  BlockScales next = {};
  next.load(consumer, product, work, work.k_origin + work.k_begin * TILE_K);
  ROLLED for (int k_tile = work.k_begin; k_tile < work.k_end; ++k_tile, stage.advance()) {
    const Descriptor<TileA> a(stage.a(), consumer.first_row());
    const Descriptor<TileB> b(stage.b(), 0);
    stage.wait();
    UNROLL for (int block = 0; block < TILE_K; block += SCALE_BLOCK) {
      const BlockScales scales = next;
      UNROLL for (int band = 0; band < BANDS; ++band) {
        float part[BAND_SUMS];
        wgmma_fence();
        UNROLL for (int k = 0; k < SCALE_BLOCK; k += MMA_K) wgmma(part, a.at(64 * band, block + k), b.at(0, block + k), k);
        wgmma_commit();
        if (band == 0) next.load(consumer, product, work, work.k_origin + k_tile * TILE_K + block + SCALE_BLOCK);
        wgmma_wait<0>();
        UNROLL for (float& sum : part) pin(sum);
        if (band == BANDS - 1 && block == TILE_K - SCALE_BLOCK) stage.release();
        UNROLL for (int i = 0; i < BAND_SUMS; ++i) sums.at[band][i] += part[i] * scales.of(band, i);
      }
    }
  }
  issued();
}
