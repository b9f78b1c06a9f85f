// One factor, by tiled TMA. Blocks that need the same tile each load a slice of it and multicast that to the rest.
#pragma once
#include "loaders/factor_tile.cuh"
#include "ptx/tma.cuh"
#include "ring.cuh"

// Which blocks of the cluster need the same tile of factor a, or of b.
template <bool IS_A> struct Sharers {
  static constexpr int COUNT = IS_A ? CLUSTER_N : CLUSTER_M / PAIR, STEP = IS_A ? CLUSTER_M : 1;

  static constexpr u32 pattern(int count) { return count ? pattern(count - 1) << STEP | 1 : 0; }
  static INLINE u32 slice() { return IS_A ? rank_n() : rank_m() / PAIR; }
  static INLINE u16 ranks() { return pattern(COUNT) << (cluster_rank() - slice() * STEP); }

  static INLINE void load(const TensorMap& map, Coordinates at, u32 to, u32 barrier) {
    if constexpr (COUNT == 1) tma_load(map, at, to, barrier);
    else tma_load_multicast(map, at, to, barrier, ranks());
  }
};

// A load fills DEPTH of the tile's K.
template <class Tile, int DEPTH = TILE_K> struct TiledFactor {
  using Shared = Sharers<Tile::IS_A>;
  static constexpr int SHARERS = Shared::COUNT;
  const TensorMap& map;
  int start, outputs, batch;

  static INLINE TiledFactor of(const Product& product, const Work& work, int batch) {
    return {Tile::IS_A ? product.map_a : product.map_b, Tile::IS_A ? work.m : work.n, Tile::IS_A ? product.m : product.n, batch};
  }

  // Calls visit(coordinates, offset in the tile) for each of this block's boxes.
  template <class Visit> INLINE void for_each_box(int k, Visit visit) const {
    constexpr int STRIP = Tile::Layout::STRIP;
    if constexpr (Tile::K_MAJOR) {
      const int first = Shared::slice() * (Tile::SEGMENT / SHARERS);
      UNROLL for (int step = 0; step < DEPTH; step += STRIP)
        UNROLL for (int row = 0; row < Tile::ROWS; row += Tile::SEGMENT)
          visit({k + step, Tile::source_row(start, Tile::first_held_row() + row, outputs) + first, batch}, Tile::origin(row + first, step));
    } else {
      const int first = Shared::slice() * (DEPTH / SHARERS);
      UNROLL for (int row = 0; row < Tile::ROWS; row += STRIP)
        visit({Tile::source_row(start, Tile::first_held_row() + row, outputs), k + first, batch}, Tile::origin(row, first));
    }
  }

  INLINE void load(int k, u32 tile, u32 barrier) const {
    for_each_box(k, [&](Coordinates at, u32 offset) { Shared::load(map, at, tile + offset, barrier); });
  }

  INLINE void prefetch(int k) const {
    for_each_box(k, [&](Coordinates at, u32) { tma_prefetch_to_l2(map, at); });
  }
};
