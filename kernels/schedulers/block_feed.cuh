// Gives all threads of a block the same sequence of work. It stays in shared memory, where it takes no registers.
#pragma once
#include "ptx/shared.cuh"

struct BlockFeed {
  static_assert(sizeof(Work) <= QUEUE_SLOT_BYTES);
  Scheduler scheduler = Scheduler(blockIdx.x, gridDim.x);
  u32 slot = 0;  // of two, as slower warps may still be reading the last

  INLINE const Work& current() const { return shared<Work>(QUEUE + slot * QUEUE_SLOT_BYTES); }

  // Also a barrier for the block. Returns whether there is more.
  INLINE bool advance(const Params& params) {
    slot ^= 1;
    if (threadIdx.x == 0) shared<Work>(QUEUE + slot * QUEUE_SLOT_BYTES) = scheduler.next(params);
    __syncthreads();
    return __shfl_sync(~0u, bool(current()), 0);
  }
};
