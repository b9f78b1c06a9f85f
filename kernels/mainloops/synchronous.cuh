// The K loop of the mainloops that read their operands into registers. The includer defines multiply_stage.
#pragma once
#include "loaders/factor_tile.cuh"
#include "ring.cuh"

INLINE void multiply_stage(Sums& sums, const Pipeline& stage, u32 first_row);

template <class Callback>
INLINE void multiply(Sums& sums, Pipeline& stage, Consumer consumer, const Product&, const Work& work, Callback issued) {
  sums = {};
  ROLLED for (int k_tile = work.k_begin; k_tile < work.k_end; ++k_tile, stage.advance()) {
    stage.wait();
    multiply_stage(sums, stage, consumer.first_row());
    __syncwarp();
    stage.release();
  }
  issued();
}
