// Fills stages for a convolution without reading a pixel again for each tap of its last axis.
// TMA lays the padded rows of the image end to end. One run of them holds what a stretch of output pixels reads at all
// TAPS of that axis, and mainloops/wgmma_halo.cuh picks each tap's lines out of it.
#pragma once
#include "loaders/other_factor.cuh"

static_assert(PATCHES_ARE_A && CLUSTER_N == 1 && sizeof(Factor) == 2);

// Where output pixels lie in the run that starts with `first`, in bytes.
struct Run {
  const Divisor& width;
  u32 column;

  INLINE Run(const Geometry& geometry, u32 first) : width(geometry.outputs[0]), column(width.take_from(first)) {}

  INLINE u32 first_line() const { return column * PIXEL_STEP / 128; }

  INLINE u32 offset(u32 later) const {
    u32 rows = column + later;
    width.take_from(rows);
    return column * PIXEL_STEP % 128 + later * PIXEL_STEP + rows * ROW_GAP;
  }
};

struct Loader {
  static constexpr int RUNS = PIXELS_ARE_ROWS ? 1 : TILE_M / STRIP / TAPS, DEPTH = PIXELS_ARE_ROWS ? STRIP : TILE_K;

  struct Step { int k; Location where; };

  const Geometry& geometry;
  const TensorMap& image;
  OtherFactor<DEPTH> other;
  int first_channel;
  Location runs[RUNS];

  INLINE Loader(const Product& product, const Work& work)
      : geometry(product.geometry), image(product.map_a), other(product, work), first_channel(work.batch * geometry.group_channels) {
    UNROLL for (int run = 0; run < RUNS; ++run) runs[run] = PIXELS_ARE_ROWS ? run_at(work.m) : tap_at(geometry, work.m + run * TAPS * STRIP);
  }

  INLINE Location run_at(u32 pixel) const {
    Location start = pixel_at(geometry, pixel);
    start.along[0] = geometry.lower[0] + Run(geometry, pixel).first_line();
    return start;
  }

  // A K tile is one strip of channels at TAPS taps. On the diagonal, only the strip of the tile's own filters counts.
  INLINE Location first_tap_at(int k) const {
    u32 row_of_taps = k / TILE_K;
    const u32 strip = DIAGONAL ? other.tiled.start / STRIP : geometry.strips.take_from(row_of_taps);
    return tap_at(geometry, (row_of_taps * TAPS * geometry.strips.value + strip) * STRIP);
  }

  INLINE Step step_at(int k, u32) const { return {k, PIXELS_ARE_ROWS ? first_tap_at(k) : run_at(k)}; }

  // Calls visit(tap, its depth in the tile's K) for each load of the other factor.
  template <class Visit> INLINE void for_each_tap(const Step& step, Visit visit) const {
    Location tap = step.where;
    UNROLL for (int depth = 0; depth < TILE_K; depth += DEPTH, tap.in_filter += geometry.tap_steps[0]) visit(tap, depth);
  }

  INLINE void load(const Step& step, const Pipeline& stage, bool with_b) const {
    UNROLL for (int run = 0; run < RUNS; ++run) {
      const Location &pixels = PIXELS_ARE_ROWS ? runs[run] : step.where, &tap = PIXELS_ARE_ROWS ? step.where : runs[run];
      tma_load_im2col<CONV_RANK, false>(image, im2col_coordinates(pixels, tap, first_channel), stage.a() + run * RUN_BYTES, stage.full_barrier(), 0);
    }
    if (with_b) for_each_tap(step, [&](const Location& tap, int depth) { other.load(step.k, tap, stage, depth); });
  }

  INLINE void prefetch(int k, bool) const {
    for_each_tap(step_at(k, 0), [&](const Location& tap, int) { other.prefetch(k, tap); });
  }
};
