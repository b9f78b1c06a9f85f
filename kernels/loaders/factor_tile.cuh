// One factor's tile in a stage. Its ROWS run along M for a, and along N for b.
#pragma once
#include "convert.cuh"
#include "swizzled.cuh"

// The tile is filled in segments of rows. Those of a gated factor come from its two halves in turn, so that one thread
// ends up with the gate and the up sum of an element, and the weights need no re-packing.
template <bool OF_A> struct FactorTile {
  static constexpr bool IS_A = OF_A, K_MAJOR = IS_A ? A_K_MAJOR : B_K_MAJOR, IS_GATED = GATED && IS_A == SWAP;
  static constexpr int ROWS = IS_A ? TILE_M : TILE_N / PAIR, SEGMENT = IS_A ? SEGMENT_M : SEGMENT_N;
  using Layout = Swizzled<Factor, K_MAJOR ? TILE_K : ROWS, K_MAJOR ? ROWS : TILE_K, K_MAJOR ? TILE_K : SEGMENT>;

  static constexpr u32 origin(u32 row, u32 k) { return K_MAJOR ? Layout::origin(k, row) : Layout::origin(row, k); }

  // Each block of a pair holds half of b's tile, from this row.
  static INLINE int first_held_row() { return IS_A || PAIR == 1 ? 0 : blockIdx.x % PAIR * ROWS; }

  // The factor's row that fills a tile's `row`, where the tile's output starts at `start` of `outputs`.
  static INLINE int source_row(int start, int row, int outputs) {
    if constexpr (!IS_GATED) return start + row;
    return start + row / (2 * SEGMENT) * SEGMENT + row % SEGMENT + row / SEGMENT % 2 * outputs;
  }

  // Of (row + later_row, k + later_k). The later parts are constant multiples of 8, kept apart from the swizzle as far
  // as they can be, so that they become a load's immediate offset.
  struct Offset { u32 own, constant; };

  static INLINE Offset offset_parts(u32 row, u32 later_row, u32 k, u32 later_k) {
    const u32 later = K_MAJOR ? later_k : later_row, within = later % Layout::STRIP;
    return {Layout::offset((K_MAJOR ? k : row) + within, K_MAJOR ? row : k), Layout::origin(later - within, K_MAJOR ? later_row : later_k)};
  }

  static INLINE u32 offset(u32 tile, u32 row, u32 later_row, u32 k, u32 later_k) {
    const Offset parts = offset_parts(row, later_row, k, later_k);
    return tile + whole(parts.own) + parts.constant;
  }

  // COUNT values that are adjacent in K.
  template <class Value, int COUNT> static INLINE Packed<Value, COUNT> read(u32 tile, u32 row, u32 later, u32 k) {
    constexpr int RUN = K_MAJOR ? COUNT : 1;
    Packed<Value, COUNT> values;
    UNROLL for (int first = 0; first < COUNT; first += RUN) {
      const Offset parts = offset_parts(row, later, k + first, 0);
      const auto stored = load_shared<Packed<Factor, RUN>>(tile + parts.own, parts.constant);
      UNROLL for (int i = 0; i < RUN; ++i) values.at[first + i] = widen<Value>(stored.at[i]);
    }
    return values;
  }
};

using TileA = FactorTile<true>;
using TileB = FactorTile<false>;
