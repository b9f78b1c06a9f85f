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
  static constexpr bool PIXELS_ARE_ROWS = Patches::K_MAJOR;
  static constexpr int BOX_ROWS = PIXELS_ARE_ROWS ? Patches::SEGMENT : STRIP, BOXES = Patches::ROWS / BOX_ROWS;

  // Where a tap's channels, or a run of pixels, lie: {channel, place in the filter, offsets} or {image, -, positions}.
  struct Location { int first, in_filter, along[3]; };
  struct Step { int k; Location where; };

  const Geometry& geometry;
  const TensorMap& image;
  TiledFactor<Other> other;
  int first_channel, first_row;
  Location boxes[BOXES];
  Location ahead;  // of one of the next 32 K tiles

  INLINE Loader(const Product& product, const Work& work)
      : geometry(product.geometry), image(PATCHES_ARE_A ? product.map_a : product.map_b),
        other{PATCHES_ARE_A ? product.map_b : product.map_a, PATCHES_ARE_A ? work.n : work.m, PATCHES_ARE_A ? product.n : product.m, work.batch},
        first_channel(work.batch * geometry.group_channels), first_row(work.batch * geometry.group_rows) {
    UNROLL for (int box = 0; box < BOXES; ++box) {
      const int row = (PATCHES_ARE_A ? work.m : work.n) + box * BOX_ROWS;
      boxes[box] = PIXELS_ARE_ROWS ? pixels_at(row + first_line()) : tap_at(row);
    }
  }

  // Each block of a multicast loads its own lines of every box.
  static INLINE int first_line() { return Shared::slice() * ((PIXELS_ARE_ROWS ? BOX_ROWS : TILE_K) / Shared::COUNT); }

  INLINE Location tap_at(int column) const {
    u32 rest = column / STRIP;
    if (rest >= geometry.strip_count) return {NO_CHANNEL};
    Location tap = {int(geometry.strips.take_from(rest)) * STRIP, geometry.first_tap};
    UNROLL for (int axis = 0; axis < CONV_RANK; ++axis) {
      const u32 index = axis < CONV_RANK - 1 ? geometry.taps[axis].take_from(rest) : rest;
      tap.along[axis] = index * geometry.dilations[axis], tap.in_filter += index * geometry.tap_steps[axis];
    }
    return tap;
  }

  INLINE Location pixels_at(u32 pixel) const {
    Location run = {};
    UNROLL for (int axis = 0; axis < CONV_RANK; ++axis)
      run.along[axis] = int(geometry.outputs[axis].take_from(pixel)) * geometry.strides[axis] + geometry.lower[axis];
    run.first = pixel;
    return run;
  }

  static INLINE Location of_lane(Location where, u32 lane) {
    where.first = __shfl_sync(~0u, where.first, lane), where.in_filter = __shfl_sync(~0u, where.in_filter, lane);
    UNROLL for (int axis = 0; axis < CONV_RANK; ++axis) where.along[axis] = __shfl_sync(~0u, where.along[axis], lane);
    return where;
  }

  // By the whole warp. A chain of divisions outlasts a small K tile, so each lane works out one tile of 32.
  INLINE Step step_at(int k, u32 count) {
    if (const int later = k + lane() * TILE_K; count % 32 == 0) ahead = PIXELS_ARE_ROWS ? tap_at(later) : pixels_at(greater(later, 0) + first_line());
    return {k, of_lane(ahead, count % 32)};
  }

  // The filter's map has the tap as its third axis, and all groups' rows along its second.
  template <class Use> INLINE void with_other(const Step& step, Use use) const {
    if constexpr (!PIXELS_ARE_ROWS) return use(other, step.k);
    const TiledFactor<Other> filter = {other.map, other.start + Other::K_MAJOR * first_row, other.outputs, step.where.in_filter};
    use(filter, step.where.first + !Other::K_MAJOR * first_row);
  }

  INLINE void load(const Step& step, const Pipeline& stage) const {
    const u32 tile = PATCHES_ARE_A ? stage.a() : stage.b(), barrier = stage.full_barrier();
    UNROLL for (int box = 0; box < BOXES; ++box) {
      const Location &pixels = PIXELS_ARE_ROWS ? boxes[box] : step.where, &tap = PIXELS_ARE_ROWS ? step.where : boxes[box];
      Im2colCoordinates at = {first_channel + tap.first, {}, pixels.first};
      UNROLL for (int axis = 0; axis < CONV_RANK; ++axis) at.pixel[axis] = pixels.along[axis], at.tap[axis] = tap.along[axis];
      const u32 offset = Patches::origin(box * BOX_ROWS + PIXELS_ARE_ROWS * first_line(), !PIXELS_ARE_ROWS * first_line());
      tma_load_im2col<CONV_RANK, (Shared::COUNT > 1)>(image, at, tile + offset, barrier, Shared::ranks());
    }
    with_other(step, [&](const auto& factor, int at) { factor.load(at, PATCHES_ARE_A ? stage.b() : stage.a(), barrier); });
  }

  // Always of the factor that is not patches.
  INLINE void prefetch(int k, bool) const {
    with_other({k, tap_at(k)}, [](const auto& factor, int at) { factor.prefetch(at); });
  }
};
