// What a scheduler hands out, and the order of tiles. The schedulers are plain C++, which the tests run on the host.
#pragma once
#include "params.cuh"

constexpr int OUT_TILE_M = TILE_M >> (GATED && SWAP), OUT_TILE_N = TILE_N >> (GATED && !SWAP);
constexpr int CLUSTER_TILE_M = OUT_TILE_M * CLUSTER_M, CLUSTER_TILE_N = OUT_TILE_N * CLUSTER_N;

struct Work {
  int k_begin, k_end;  // K tiles; none means that the scheduler has finished
  int k_origin;        // the K at which tile 0 starts. Below 0 TMA reads zeros, which is how an empty sum is made.
  int m, n;            // where the output tile starts
  int m_end, n_end;    // where the output, or the group's part of it, ends
  int batch;           // or group
  int group_k;         // ragged K: where the group starts
  int blank;           // rows after the last group: they are stored as zeros
  int split_tile, first_unit, unit, last_unit;  // stream-K: the units that share this tile

  explicit operator bool() const { return k_end > k_begin; }
  int product() const { return PRODUCTS > 1 ? batch : 0; }
  u32 parts() const { return last_unit - first_unit + 1; }
};

// Walks bands that are `swizzle` tiles wide, so that tiles which run together share both factors in L2.
// The last band is narrower: unlike CUTLASS, we schedule no padding tiles.
INLINE void place_tile(Work& work, u32 tile, u32 tiles_m, u32 tiles_n, const Schedule& schedule) {
  const u32 length = schedule.along_n ? tiles_n : tiles_m, breadth = schedule.along_n ? tiles_m : tiles_n;
  const u32 band_start = tile / (schedule.swizzle * length) * schedule.swizzle, within = tile - band_start * length;
  const u32 width = lesser<u32>(schedule.swizzle, breadth - band_start);
  const u32 along = within / width, across = band_start + within % width;
  work.m += (schedule.along_n ? across : along) * CLUSTER_TILE_M;
  work.n += (schedule.along_n ? along : across) * CLUSTER_TILE_N;
}

// All of K for one tile of a batched product; nothing past the last tile.
INLINE Work whole_tile(const Params& params, u32 tile) {
  const Schedule& schedule = params.schedule;
  const Product& product = params.products[0];
  const u32 tiles = schedule.tiles_m * schedule.tiles_n;
  Work work = {};
  if (tile >= tiles * schedule.batches) return work;
  work.k_end = schedule.k_tiles;
  work.k_origin = product.k ? 0 : -TILE_K * schedule.k_tiles;
  work.m_end = product.m, work.n_end = product.n;
  if (schedule.along_batch) work.batch = tile % schedule.batches, tile /= schedule.batches;
  else if (tile >= tiles) work.batch = tile / tiles, tile %= tiles;
  place_tile(work, tile, schedule.tiles_m, schedule.tiles_n, schedule);
  return work;
}
