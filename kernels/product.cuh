// The kernel in which warps specialise, from sm90. The builder has included one Scheduler, Loader, Mainloop and Fusion above this file.
// Threads: CONSUMERS warpgroups, then the loader's warp (or warpgroup, if it gathers), then the scheduler's if its
// answers are queued, then the one that issues the MMAs if they sum in tensor memory. Or else the last two
// warps of the loader's warpgroup realign factor a.
#pragma once
#include "epilogues/epilogue.cuh"
#include "loaders/block_scales.cuh"
#include "loaders/micro_scales.cuh"

template <class Loader> INLINE void prefetch_factor(const Params& params, const Work& work) {
  const int k_tile = work.k_begin + lane();
  if (lane() < params.schedule.l2_prefetch && k_tile < work.k_end)
    Loader(params.products[0], work).prefetch(work.k_origin + k_tile * TILE_K, params.schedule.prefetches_a);
  __syncwarp();
}

// A template, so that each loader needs only the methods of its kind.
template <class Loader> INLINE void produce(const Params& params) {
  Feed feed;
  Pipeline stage;
  if constexpr (QUEUED) wait_for_previous_kernel();
  Work work = feed.next(params);
  if constexpr (!QUEUED) {
    // L2 is coherent, so a prefetch is harmless even while the previous kernel still writes.
    if constexpr (!GATHERS) prefetch_factor<Loader>(params, work);
    wait_for_previous_kernel();
  }
  allow_next_kernel();
  for (int held_n = -1, held_batch = 0; work; held_n = work.n, held_batch = work.batch, work = feed.next(params)) {
    const Product& product = params.products[work.product()];
    Loader loader(product, work);
    const bool with_b = !RESIDENT_K_TILES || work.n != held_n || work.batch != held_batch;
    if (RESIDENT_K_TILES && with_b) Pipeline(stage).outlast_readers(STAGES);  // every stage in use reads the old b
    ROLLED for (int k_tile = work.k_begin; k_tile < work.k_end; ++k_tile, stage.advance()) {
      const int k = work.k_origin + k_tile * TILE_K;
      if constexpr (GATHERS) {
        loader.fill(k, stage);
      } else {
        const auto step = loader.step_at(k, k_tile - work.k_begin);
        stage.acquire();
        if (elect_one()) {
          mbarrier_arrive_expecting(stage.full_barrier(), A_LOADED_BYTES + with_b * Pipeline::B_BYTES);
          loader.load(step, stage, with_b);
        }
        if constexpr (BLOCK_SCALED) load_block_scales<32>(product, work, k, stage);
        if constexpr (MICRO_SCALED) MicroScales<TileA>::load(product, work, k, stage), MicroScales<TileB>::load(product, work, k, stage);
        if constexpr (BLOCK_SCALED || MICRO_SCALED) mbarrier_arrive_after_copies(stage.full_barrier());
      }
    }
    // The consumers add up a tile's parts in the stages, between these two barriers.
    if constexpr (CLUSTER_K > 1) cluster_sync(), cluster_sync();
  }
  if constexpr (GATHERS) commit_copies(), wait_for_copies<0>();
  if constexpr (MULTICAST > 1) stage.outlast_readers(STAGES);
}

template <class Mainloop> INLINE void issue(const Params& params) {
  Feed feed;
  Pipeline stage;
  Mainloop mainloop;
  while (const Work work = feed.next(params)) {
    mainloop.issue(stage, work);
    if constexpr (CLUSTER_K > 1) __syncwarp(), cluster_sync(), cluster_sync();
  }
  mainloop.free();
}

struct Realigner;

template <class Realigner> INLINE void realign(const Params& params) {
  Feed feed;
  Pipeline stage;
  const Realigner realigner = {params.products[0]};
  while (const Work work = feed.next(params))
    ROLLED for (int k_tile = work.k_begin; k_tile < work.k_end; ++k_tile, stage.advance()) realigner.realign(k_tile * TILE_K, stage);
}

INLINE void consume(const Params& params, Consumer consumer) {
  Feed feed;
  Mainloop mainloop;
  Pipeline stage;
  Epilogue epilogue;
  Work work = feed.next(params);
  wait_for_previous_kernel();
  allow_next_kernel();
  // In ping-pong the warpgroups take tiles and the tensor cores in turn, so one's epilogue hides behind the other's sums.
  const auto pass_turn = [&] {
    if constexpr (PINGPONG) consumer.pass_turn();
  };
  if ((PINGPONG || Mainloop::IN_TURNS) && consumer.index == 1) consumer.pass_turn();
  for (bool my_turn = consumer.index == 0; work; work = feed.next(params), my_turn = !my_turn) {
    if (PINGPONG && !my_turn) {
      stage.skip(work.k_end - work.k_begin);
      continue;
    }
    const Place place = {params.products[work.product()], work, consumer};
    Sums sums;
    epilogue.fetch(place);
    if constexpr (PINGPONG) consumer.await_turn();
    mainloop.multiply(sums, stage, consumer, place.product, work, pass_turn);
    epilogue.stage(place);
    if constexpr (CLUSTER_K > 1) sum_over_cluster(sums, consumer);
    epilogue.finish(sums, place, params.schedule);
    if constexpr (CLUSTER_K > 1) fence_for_copy_engine(), __syncwarp(), cluster_sync();
  }
  epilogue.drain();
}

// A template, so that only the kernels with an issuer or a realigner need their methods.
template <class Mainloop, class Realigner> INLINE void run_block(const Params& params) {
  constexpr u32 ISSUER = 4 * CONSUMERS + 1 + QUEUED;
  const u32 warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  if (warp == 0) {
    Pipeline::init(), Feed::init(), Epilogue::init();
    if constexpr (TENSOR_MEMORY) Mainloop::init();
    mbarrier_publish_init();
    fence_for_copy_engine();
  } else if (warp == 1 && elect_one()) {
    if (!GATHERS) prefetch_map(params.products[0].map_a), prefetch_map(params.products[0].map_b);
    if (REALIGNS) prefetch_map(params.products[0].tensor_maps[TENSOR_MAPS - 1]);
    if (TMA_EPILOGUE) prefetch_map(params.products[0].tensor_maps[0]);
  }
  __syncwarp();
  __syncthreads();
  if constexpr (MULTICAST > 1) cluster_sync();
  if constexpr (TENSOR_MEMORY) Mainloop::allocate(warp == ISSUER);

  if (warp >= 4 * CONSUMERS) {
    if constexpr (CONSUMER_REGISTERS > 0) shrink_registers<PRODUCER_REGISTERS>();
    if (GATHERS || warp == 4 * CONSUMERS) {
      produce<Loader>(params);
    } else if (QUEUED && warp == 4 * CONSUMERS + 1 && lane() == 0 && cluster_rank() == 0) {
      wait_for_previous_kernel();
      Feed::publish(params);
    } else if constexpr (TENSOR_MEMORY) {
      if (warp == ISSUER) issue<Mainloop>(params);
    } else if constexpr (REALIGNS) {
      if (warp >= 4 * CONSUMERS + 4 - REALIGNERS / 32) realign<Realigner>(params);
    }
  } else {
    if constexpr (CONSUMER_REGISTERS > 0) grow_registers<CONSUMER_REGISTERS>();
    consume(params, Consumer{consumer_of(warp)});
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) product(const __grid_constant__ Params params) { run_block<Mainloop, Realigner>(params); }
