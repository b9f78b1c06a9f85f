// Gives the loader and the consumers the same sequence of work.
// A scheduler that reads no memory simply runs in each of them. One that does runs FETCH_AHEAD tiles ahead, in one
// thread of the cluster's first block, and its answers are queued in every block.
#pragma once
#include "ptx/control.cuh"
#include "ring.cuh"

INLINE Scheduler cluster_scheduler() { return Scheduler(blockIdx.x / CLUSTER, gridDim.x / CLUSTER); }

struct DirectFeed {
  Scheduler scheduler = cluster_scheduler();

  static INLINE void init() {}
  static INLINE void publish(const Params&) {}
  INLINE Work next(const Params& params) { return block_share(scheduler.next(params)); }
};

struct QueuedFeed : Ring<FETCH_AHEAD, QUEUE_BARRIERS> {
  static constexpr int WORDS = sizeof(Work) / 4;
  static_assert(sizeof(Work) <= QUEUE_SLOT_BYTES);

  static INLINE void init() { Ring::init(1, CLUSTER * (4 * CONSUMERS + 1 + TENSOR_MEMORY)); }

  INLINE u32 entry() const { return QUEUE + slot * QUEUE_SLOT_BYTES; }

  static INLINE void publish(const Params& params) {
    Scheduler scheduler = cluster_scheduler();
    QueuedFeed queue;
    Work work;
    do {
      queue.acquire();
      work = scheduler.next(params);
      if constexpr (CLUSTER == 1) {
        shared<Work>(queue.entry()) = work;
        mbarrier_arrive(queue.full_barrier());
      } else {
        u32 words[WORDS];
        memcpy(words, &work, sizeof(work));
        ROLLED for (int rank = 0; rank < CLUSTER; ++rank) {
          UNROLL for (int i = 0; i < WORDS; ++i) store_to_peer(queue.entry() + 4 * i, rank, words[i]);
          mbarrier_arrive_at_peer<true>(queue.full_barrier(), rank);
        }
      }
      queue.advance();
    } while (work);
    if constexpr (CLUSTER > 1) queue.outlast_readers(FETCH_AHEAD - 1);  // the last entry is not released
  }

  // By a whole warp.
  INLINE Work next(const Params&) {
    mbarrier_wait<(CLUSTER > 1)>(full_barrier(), phase);
    Work work = shared<Work>(entry());
    // A shuffled value is known to be uniform, which keeps the K loop's counters out of vector registers.
    work.k_begin = __shfl_sync(~0u, work.k_begin, 0), work.k_end = __shfl_sync(~0u, work.k_end, 0);
    if constexpr (CLUSTER > 1) fence_block();  // a remote arrival could overtake the reads
    __syncwarp();
    if (lane() == 0 && work) CLUSTER > 1 ? mbarrier_arrive_at_peer(empty_barrier(), 0) : mbarrier_arrive(empty_barrier());
    advance();
    return block_share(work);
  }
};
