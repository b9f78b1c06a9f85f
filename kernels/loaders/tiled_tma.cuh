// Fills stages for a matrix product.
#pragma once
#include "loaders/tiled_factor.cuh"

struct Loader {
  TiledFactor<TileA> a;
  TiledFactor<TileB> b;

  // Under ragged K a map's third axis steps along K too, which moves the origin of its bounds check to the group's start.
  static INLINE int batch(const Work& work, int is_batched) { return RAGGED_K ? work.group_k : work.batch * is_batched; }

  INLINE Loader(const Product& product, const Work& work)
      : a{product.map_a, work.m, product.m, batch(work, product.a_is_batched)},
        b{product.map_b, work.n, product.n, batch(work, product.b_is_batched)} {}

  INLINE int step_at(int k, u32) const { return k; }

  INLINE void load(int k, const Pipeline& stage) const {
    a.load(k, stage.a(), stage.full_barrier());
    b.load(k, stage.b(), stage.full_barrier());
  }

  INLINE void prefetch(int k, bool of_a) const { of_a ? a.prefetch(k) : b.prefetch(k); }
};
