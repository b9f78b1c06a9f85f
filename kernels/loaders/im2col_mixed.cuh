// Fills stages for a convolution: the loader's whole warpgroup gathers the patches, and TMA brings the other factor.
#pragma once
#include "loaders/other_factor.cuh"
#include "loaders/patch_source.cuh"

struct Loader {
  static constexpr int COPIES = Gather<PatchSource>::COPIES, BATCH = 4;  // more addresses at once would spill
  Gather<PatchSource> patches;
  OtherFactor<> other;

  INLINE Loader(const Product& product, const Work& work) : patches(product, work), other(product, work) {}

  INLINE void gather(const Pipeline& stage) {
    UNROLL for (int first = 0; first < COPIES; first += BATCH) patches.start(first, first + BATCH, stage);
  }

  // Every thread arrives at the stage's barrier, once its own part has landed.
  INLINE void fill(int k, const Pipeline& stage) {
    const Location where = patches.seek(k, true);
    if constexpr (THROUGH_REGISTERS) gather(stage);  // which needs no stage yet
    stage.acquire();
    if (warpgroup_thread() == 0) {
      mbarrier_arrive_expecting(stage.full_barrier(), Other::Layout::BYTES);
      other.load(k, where, stage);
    }
    if constexpr (THROUGH_REGISTERS) patches.land(stage), mbarrier_arrive(stage.full_barrier());
    else gather(stage), mbarrier_arrive_after_copies(stage.full_barrier());
  }
};
