// Fills stages for a convolution, with the patches by im2col TMA.
#pragma once
#include "loaders/other_factor.cuh"

struct Loader {
  using Shared = Sharers<PATCHES_ARE_A>;
  static_assert(TILE_K == STRIP && Patches::Layout::STRIP == STRIP);
  static constexpr int BOX_ROWS = PIXELS_ARE_ROWS ? Patches::SEGMENT : STRIP, BOXES = Patches::ROWS / BOX_ROWS;

  struct Step { int k; Location where; };

  const Geometry& geometry;
  const TensorMap& image;
  OtherFactor<> other;
  int first_channel;
  Location boxes[BOXES];
  Location ahead;  // of one of the next 32 K tiles

  INLINE Loader(const Product& product, const Work& work)
      : geometry(product.geometry), image(PATCHES_ARE_A ? product.map_a : product.map_b),
        other(product, work), first_channel(work.batch * geometry.group_channels) {
    UNROLL for (int box = 0; box < BOXES; ++box) {
      const int row = (PATCHES_ARE_A ? work.m : work.n) + Patches::first_held_row() + box * BOX_ROWS;
      boxes[box] = PIXELS_ARE_ROWS ? pixel_at(geometry, row + first_line()) : tap_at(geometry, row);
    }
  }

  // Each block of a multicast loads its own lines of every box.
  static INLINE int first_line() { return Shared::slice() * ((PIXELS_ARE_ROWS ? BOX_ROWS : TILE_K) / Shared::COUNT); }

  static INLINE Location of_lane(Location where, u32 lane) {
    where.first = __shfl_sync(~0u, where.first, lane), where.in_filter = __shfl_sync(~0u, where.in_filter, lane);
    UNROLL for (int axis = 0; axis < CONV_RANK; ++axis) where.along[axis] = __shfl_sync(~0u, where.along[axis], lane);
    return where;
  }

  // By the whole warp. A chain of divisions outlasts a small K tile, so each lane works out one tile of 32.
  INLINE Step step_at(int k, u32 count) {
    if (const int later = k + lane() * TILE_K; count % 32 == 0) ahead = PIXELS_ARE_ROWS ? tap_at(geometry, later) : pixel_at(geometry, greater(later, 0) + first_line());
    return {k, of_lane(ahead, count % 32)};
  }

  INLINE void load(const Step& step, const Pipeline& stage, bool with_b) const {
    const u32 tile = PATCHES_ARE_A ? stage.a() : stage.b(), barrier = stage.full_barrier();
    UNROLL for (int box = 0; box < BOXES; ++box) {
      const Location &pixels = PIXELS_ARE_ROWS ? boxes[box] : step.where, &tap = PIXELS_ARE_ROWS ? step.where : boxes[box];
      const Im2colCoordinates at = im2col_coordinates(pixels, tap, first_channel);
      const u32 offset = Patches::origin(box * BOX_ROWS + PIXELS_ARE_ROWS * first_line(), !PIXELS_ARE_ROWS * first_line());
      tma_load_im2col<CONV_RANK, (Shared::COUNT > 1)>(image, at, tile + offset, barrier, Shared::ranks());
    }
    if (with_b) other.load(step.k, step.where, stage);
  }

  // Always of the factor that is not patches.
  INLINE void prefetch(int k, bool) const { other.prefetch(k, tap_at(geometry, k)); }
};
