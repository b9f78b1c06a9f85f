// A ring of shared-memory slots between a writer and its readers. Each slot has a full and an empty barrier.
#pragma once
#include "block.cuh"
#include "ptx/tma.cuh"

template <int SLOTS, u32 BARRIERS> struct Ring {
  u32 slot = 0, phase = 0;

  // By one warp.
  static INLINE void init(u32 writers, u32 readers) {
    static_assert(SLOTS <= 32);
    if (lane() < SLOTS) mbarrier_init(BARRIERS + 8 * lane(), writers), mbarrier_init(BARRIERS + 8 * (SLOTS + lane()), readers);
  }

  INLINE u32 full_barrier() const { return BARRIERS + 8 * slot; }
  INLINE u32 empty_barrier() const { return BARRIERS + 8 * (SLOTS + slot); }
  INLINE void acquire() const { mbarrier_wait(empty_barrier(), phase ^ 1); }

  INLINE void advance() {
    if (++slot == SLOTS) slot = 0, phase ^= 1;
  }

  // A block must outlive its peers' arrivals at its barriers, so the writer waits for those at its next `slots`.
  INLINE void outlast_readers(int slots) {
    ROLLED for (; slots; --slots, advance()) acquire();
  }

  INLINE void skip(u32 slots) {
    phase ^= (slot + slots) / SLOTS & 1;
    slot = (slot + slots) % SLOTS;
  }
};

constexpr int REALIGNERS = 64;  // threads; see loaders/skewed_tma.cuh

// The ring of factor tiles, from the loader to the mainloop.
struct Pipeline : Ring<STAGES, PIPELINE_BARRIERS> {
  static constexpr u32 B_BYTES = TILE_N / PAIR * TILE_K * sizeof(Factor), STAGE_BYTES = A_BYTES + (RESIDENT_K_TILES ? 0 : B_BYTES);
  static_assert(STAGES * STAGE_BYTES == PIPELINE_BYTES);
  u32 k_tile = 0;  // of a resident b, which has all its K tiles beside the stages

  // A multicast fills a stage in several blocks at once, so each waits for the consumer warps of them all.
  // With tensor memory it waits for their MMAs instead, and a pair's first block is also told when the second's is full.
  static INLINE void init() {
    constexpr u32 CONSUMER_WARPS = TENSOR_MEMORY && !BLOCK_SCALED ? 0 : 4 * TEAM * MULTICAST;
    Ring::init(1 + 32 * (BLOCK_SCALED || MICRO_SCALED) + 128 * GATHERS + (PAIR > 1 && !pair_rank()), CONSUMER_WARPS + TENSOR_MEMORY * MULTICAST / PAIR);
    if (REALIGNS && lane() < STAGES) mbarrier_init(REALIGNED_BARRIERS + 8 * lane(), REALIGNERS);
  }

  INLINE void advance() {
    Ring::advance();
    if (RESIDENT_K_TILES && ++k_tile == RESIDENT_K_TILES) k_tile = 0;
  }

  INLINE u32 a() const { return slot * STAGE_BYTES; }
  INLINE u32 b() const { return RESIDENT_K_TILES ? RESIDENT + k_tile * B_BYTES : a() + A_BYTES; }
  INLINE u32 realigned_barrier() const { return REALIGNED_BARRIERS + 8 * slot; }

  // wgmma reads as the copy engine does, so it sees what threads have copied only after a fence.
  template <bool FOR_WGMMA = false> INLINE void wait() const {
    mbarrier_wait(full_barrier(), phase);
    if constexpr (REALIGNS) mbarrier_wait(realigned_barrier(), phase);
    if constexpr (FOR_WGMMA && (GATHERS || REALIGNS || MICRO_SCALED)) fence_for_copy_engine();
  }

  INLINE void release() const {
    if (lane() >= MULTICAST) return;
    if constexpr (MULTICAST == 1) mbarrier_arrive(empty_barrier());
    else mbarrier_arrive_at_peer(empty_barrier(), rank_k() * MULTICAST + lane());
  }
};
