// Fills stages for a convolution. TMA gathers one factor from an image, as lines of one pixel's channels at one tap.
// Forward and for the data gradient, pixels are rows and K runs over taps and channels; for the weight gradient it is
// the other way round. The other factor is the filter, or the output's gradient.
#pragma once
#include "loaders/tiled_factor.cuh"

struct Loader {
  using Patches = FactorTile<PATCHES_ARE_A>;
  using Other = FactorTile<!PATCHES_ARE_A>;
  using Shared = Sharers<PATCHES_ARE_A>;
  static constexpr int STRIP = 128 / sizeof(Factor);
  static constexpr int NO_CHANNEL = 1 << 30;  // outside every map, so it reads zeros
  static_assert(TILE_K == STRIP && Patches::Layout::STRIP == STRIP);

  const Geometry& geometry;
  const TensorMap& image;
  TiledFactor<Other> other;
  int start, group;

  INLINE Loader(const Product& product, const Work& work)
      : geometry(product.geometry), image(PATCHES_ARE_A ? product.map_a : product.map_b),
        other{PATCHES_ARE_A ? product.map_b : product.map_a, PATCHES_ARE_A ? work.n : work.m, PATCHES_ARE_A ? product.n : product.m, work.batch},
        start(PATCHES_ARE_A ? work.m : work.n), group(work.batch) {}

  struct Tap {
    int channel, in_filter;
    u16 offsets[3];
  };

  INLINE Tap tap_of(int column) const {
    u32 rest = column / STRIP;
    if (rest >= geometry.strip_count) return {NO_CHANNEL};
    Tap tap = {int(geometry.strips.take_from(rest)) * STRIP, geometry.first_tap};
    UNROLL for (int axis = 0; axis < CONV_RANK; ++axis) {
      const u32 index = axis < CONV_RANK - 1 ? geometry.taps[axis].take_from(rest) : rest;
      tap.offsets[axis] = index * geometry.dilations[axis], tap.in_filter += index * geometry.tap_steps[axis];
    }
    return tap;
  }

  INLINE void load_patches(u32 pixel, const Tap& tap, u32 to, u32 barrier) const {
    Im2colCoordinates at = {tap.channel + group * geometry.group_channels};
    UNROLL for (int axis = 0; axis < CONV_RANK; ++axis) {
      at.pixel[axis] = int(geometry.outputs[axis].take_from(pixel)) * geometry.strides[axis] + geometry.lower[axis];
      at.tap[axis] = tap.offsets[axis];
    }
    at.image = pixel;
    tma_load_im2col<CONV_RANK, (Shared::COUNT > 1)>(image, at, to, barrier, Shared::ranks());
  }

  // The filter's map has the tap as its third axis, and all groups' rows along its second.
  template <class Use> INLINE void with_other(int k, Use use) const {
    if constexpr (!Patches::K_MAJOR) return use(other, k);
    const Tap tap = tap_of(k);
    const int rows = group * geometry.group_rows;
    use(TiledFactor<Other>{other.map, other.start + Other::K_MAJOR * rows, other.outputs, tap.in_filter}, tap.channel + !Other::K_MAJOR * rows);
  }

  INLINE void load(int k, const Pipeline& stage) const {
    const u32 tile = PATCHES_ARE_A ? stage.a() : stage.b(), barrier = stage.full_barrier();
    if constexpr (Patches::K_MAJOR) {
      const int first = Shared::slice() * (Patches::SEGMENT / Shared::COUNT);
      UNROLL for (int row = 0; row < Patches::ROWS; row += Patches::SEGMENT)
        load_patches(start + row + first, tap_of(k), tile + Patches::origin(row + first, 0), barrier);
    } else {
      const int first = Shared::slice() * (TILE_K / Shared::COUNT);
      UNROLL for (int row = 0; row < Patches::ROWS; row += STRIP)
        load_patches(greater(k, 0) + first, tap_of(start + row), tile + Patches::origin(row, first), barrier);
    }
    with_other(k, [&](const auto& factor, int at) { factor.load(at, PATCHES_ARE_A ? stage.b() : stage.a(), barrier); });
  }

  INLINE void prefetch_weights(int k) const {
    with_other(k, [](const auto& factor, int at) { factor.prefetch(at); });
  }
};
