// Each cluster takes every `clusters`-th tile.
#pragma once
#include "schedulers/work.cuh"

struct Scheduler {
  u32 tile, clusters;

  INLINE Scheduler(u32 cluster, u32 clusters) : tile(cluster), clusters(clusters) {}

  INLINE Work next(const Params& params) {
    tile += clusters;
    return whole_tile(params, tile - clusters);
  }
};
