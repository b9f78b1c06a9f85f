// Each cluster draws its tiles from a counter. The first tile too, so a block that starts late holds nothing up.
#pragma once
#include "schedulers/work.cuh"

struct Scheduler {
  INLINE Scheduler(u32, u32) {}

  INLINE Work next(const Params& params) { return whole_tile(params, atomicAdd(params.schedule.counters, 1u)); }
};
