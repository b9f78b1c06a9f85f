// A convolution's filter, or its output's gradient, by tiled TMA. A load fills DEPTH of the tile's K.
#pragma once
#include "loaders/patches.cuh"
#include "loaders/tiled_factor.cuh"

template <int DEPTH = TILE_K> struct OtherFactor {
  using Tiled = TiledFactor<Other, DEPTH>;
  Tiled tiled;
  int first_row;

  INLINE OtherFactor(const Product& product, const Work& work)
      : tiled(Tiled::of(product, work, work.batch)), first_row(work.batch * product.geometry.group_rows) {}

  // The filter's map has the tap as its third axis, and all groups' rows along its second.
  template <class Use> INLINE void with_factor(int k, const Location& tap, Use use) const {
    if constexpr (!PIXELS_ARE_ROWS) return use(tiled, k);
    use(Tiled{tiled.map, tiled.start + Other::K_MAJOR * first_row, tiled.outputs, tap.in_filter}, tap.first + !Other::K_MAJOR * first_row);
  }

  // `depth` is where in the tile's K the load lands.
  INLINE void load(int k, const Location& tap, const Pipeline& stage, int depth = 0) const {
    const u32 to = (PATCHES_ARE_A ? stage.b() : stage.a()) + Other::origin(0, depth);
    with_factor(k, tap, [&](const Tiled& factor, int at) { factor.load(at, to, stage.full_barrier()); });
  }

  INLINE void prefetch(int k, const Location& tap) const {
    with_factor(k, tap, [](const Tiled& factor, int at) { factor.prefetch(at); });
  }
};
