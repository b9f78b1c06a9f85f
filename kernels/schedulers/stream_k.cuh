// The K tiles of the first `split_tiles` tiles form one line, cut into `split_units` near-equal units. Each later tile
// is a unit by itself. Split-K is the case of a whole number of units a tile, and data-parallel that of no split tiles.
#pragma once
#include "schedulers/work.cuh"

INLINE void name_sharers(Work& work, u32 tile, const Schedule& schedule) {
  const u32 units = schedule.split_units, k_tiles = schedule.k_tiles, line = schedule.split_tiles * k_tiles;
  work.split_tile = tile;
  work.first_unit = (u64(tile * k_tiles + 1) * units - 1) / line;
  work.last_unit = (u64(tile * k_tiles + k_tiles) * units - 1) / line;
}

struct Scheduler {
  u32 unit, clusters;
  u32 done = 0;  // K tiles of this unit already handed out

  INLINE Scheduler(u32 cluster, u32 clusters) : unit(cluster), clusters(clusters) {}

  INLINE Work next(const Params& params) {
    const Schedule& schedule = params.schedule;
    const u32 units = schedule.split_units, k_tiles = schedule.k_tiles, line = schedule.split_tiles * k_tiles;
    const u32 current = unit;
    const bool split = current < units;
    const u32 begin = split ? u64(line) * current / units + done : 0;
    const u32 tile = split ? begin / k_tiles : schedule.split_tiles + current - units;
    Work work = whole_tile(params, tile);
    if (split) {
      const u32 tile_begin = tile * k_tiles, tile_end = tile_begin + k_tiles, end = u64(line) * (current + 1) / units;
      work.k_begin = begin - tile_begin;
      work.k_end = lesser(end, tile_end) - tile_begin;
      work.unit = current;
      name_sharers(work, tile, schedule);
      done = end > tile_end ? done + tile_end - begin : 0;
    }
    if (!done) unit += clusters;
    return work;
  }
};
