// The tiles of all groups form one line, of which each cluster takes every `clusters`-th. Sizes are read on the device.
#pragma once
#include "schedulers/work.cuh"

struct Scheduler {
  u32 tile, clusters;  // `tile` counts from the start of `group`
  int group = 0, begin = 0;

  INLINE Scheduler(u32 cluster, u32 clusters) : tile(cluster), clusters(clusters) {}

  INLINE Work next(const Params& params) {
    const Schedule& schedule = params.schedule;
    // With ragged rows, those after the last offset are one more group.
    for (; group < schedule.batches + (RAGGED_M || RAGGED_N); ++group) {
      const Product& product = params.products[PRODUCTS > 1 ? group : 0];
      const int total = RAGGED_M ? product.m : RAGGED_N ? product.n : product.k;
      const bool blank = group == schedule.batches;
      // Clamped, so that bad offsets give overlapping tiles to no one and touch nothing outside the arrays.
      const int end = PRODUCTS > 1 || blank ? total : lesser(greater(schedule.offsets[group], begin), total);
      Work work = {};
      work.m = RAGGED_M ? begin : 0, work.m_end = RAGGED_M ? end : product.m;
      work.n = RAGGED_N ? begin : 0, work.n_end = RAGGED_N ? end : product.n;
      const u32 tiles_m = ceil_div(work.m_end - work.m, CLUSTER_TILE_M), tiles_n = ceil_div(work.n_end - work.n, CLUSTER_TILE_N);
      if (tile < tiles_m * tiles_n) {
        const int k = blank ? 0 : RAGGED_K ? end - begin : product.k;
        work.k_end = greater(ceil_div(k, TILE_K), 1);
        // Ragged K ends its last tile at the group's end. The first then starts below 0, not in another group.
        if (RAGGED_K || !k) work.k_origin = k - work.k_end * TILE_K;
        work.batch = group, work.group_k = begin, work.blank = blank;
        place_tile(work, tile, tiles_m, tiles_n, schedule);
        tile += clusters;
        return work;
      }
      tile -= tiles_m * tiles_n;
      begin = end;
    }
    return {};
  }
};
