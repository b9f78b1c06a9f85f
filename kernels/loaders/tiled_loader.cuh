// Fills stages for a matrix product.
#pragma once
#include "loaders/tiled_factor.cuh"

template <class FactorA> struct TiledLoader {
  FactorA a;
  TiledFactor<TileB> b;

  // Under ragged K a map's third axis steps along K too, which moves the origin of its bounds check to the group's start.
  static INLINE int batch(const Work& work, int is_batched) { return RAGGED_K ? work.group_k : work.batch * is_batched; }

  INLINE TiledLoader(const Product& product, const Work& work)
      : a(FactorA::of(product, work, batch(work, product.a_is_batched))),
        b(TiledFactor<TileB>::of(product, work, batch(work, product.b_is_batched))) {}

  INLINE int step_at(int k, u32) const { return k; }

  INLINE void load(int k, const Pipeline& stage, bool with_b) const {
    a.load(k, stage.a(), stage.full_barrier());
    if (with_b) b.load(k, stage.b(), stage.full_barrier());
  }

  INLINE void prefetch(int k, bool of_a) const { of_a ? a.prefetch(k) : b.prefetch(k); }
};
