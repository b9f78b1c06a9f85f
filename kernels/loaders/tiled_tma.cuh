// Fills stages by tiled TMA. Blocks that need the same tile each load a slice of it and multicast that to the rest.
#pragma once
#include "loaders/factor_tile.cuh"
#include "ptx/tma.cuh"
#include "ring.cuh"

template <class Tile, int SHARERS> struct TiledFactor {
  const TensorMap& map;
  int start, outputs, batch;
  u32 slice;
  u16 sharer_ranks;

  // Calls visit(coordinates, offset in the tile) for each of this block's boxes.
  template <class Visit> INLINE void for_each_box(int k, Visit visit) const {
    constexpr int STRIP = Tile::Layout::STRIP;
    if constexpr (Tile::K_MAJOR) {
      const int first = slice * (Tile::SEGMENT / SHARERS);
      UNROLL for (int step = 0; step < TILE_K; step += STRIP)
        UNROLL for (int row = 0; row < Tile::ROWS; row += Tile::SEGMENT)
          visit({k + step, Tile::source_row(start, row, outputs) + first, batch}, Tile::origin(row + first, step));
    } else {
      const int first = slice * (TILE_K / SHARERS);
      UNROLL for (int row = 0; row < Tile::ROWS; row += STRIP)
        visit({Tile::source_row(start, row, outputs), k + first, batch}, Tile::origin(row, first));
    }
  }

  INLINE void load(int k, u32 tile, u32 barrier) const {
    for_each_box(k, [&](Coordinates at, u32 offset) {
      if constexpr (SHARERS == 1) tma_load(map, at, tile + offset, barrier);
      else tma_load_multicast(map, at, tile + offset, barrier, sharer_ranks);
    });
  }

  INLINE void prefetch(int k) const {
    for_each_box(k, [&](Coordinates at, u32) { tma_prefetch_to_l2(map, at); });
  }
};

struct Loader {
  TiledFactor<TileA, CLUSTER_N> a;
  TiledFactor<TileB, CLUSTER_M> b;

  static constexpr u32 ranks(int count, int step) { return count ? ranks(count - 1, step) << step | 1 : 0; }

  // Under ragged K a map's third axis steps along K too, which moves the origin of its bounds check to the group's start.
  static INLINE int batch(const Work& work, int is_batched) { return RAGGED_K ? work.group_k : work.batch * is_batched; }

  INLINE Loader(const Product& product, const Work& work)
      : a{product.map_a, work.m, product.m, batch(work, product.a_is_batched), rank_n(),
          u16(ranks(CLUSTER_N, CLUSTER_M) << (cluster_rank() - rank_n() * CLUSTER_M))},
        b{product.map_b, work.n, product.n, batch(work, product.b_is_batched), rank_m(),
          u16(ranks(CLUSTER_M, 1) << (cluster_rank() - rank_m()))} {}

  INLINE void load(int k, const Pipeline& stage) const {
    a.load(k, stage.a(), stage.full_barrier());
    b.load(k, stage.b(), stage.full_barrier());
  }

  INLINE void prefetch_weights(int k) const { SWAP ? a.prefetch(k) : b.prefetch(k); }
};
