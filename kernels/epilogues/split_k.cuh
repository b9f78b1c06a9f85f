// Adds up the parts of a tile whose K was shared out. Both ways add in K order, so results repeat bit for bit.
#pragma once
#include "epilogues/chunk.cuh"

constexpr int PIECE_SUMS = 16 / sizeof(Sum), BAND_PIECES = BAND_SUMS / PIECE_SUMS, PIECES = BANDS * BAND_PIECES;
using Piece = Packed<Sum, PIECE_SUMS>;

INLINE Sum* piece_in(Sums& sums, int piece) { return &sums.at[piece / BAND_PIECES][piece % BAND_PIECES * PIECE_SUMS]; }

INLINE Piece piece_of(Sums& sums, int piece) {
  Piece values;
  UNROLL for (int i = 0; i < PIECE_SUMS; ++i) values.at[i] = piece_in(sums, piece)[i];
  return values;
}

INLINE void add_piece(Sums& sums, int piece, const Piece& values, bool first) {
  UNROLL for (int i = 0; i < PIECE_SUMS; ++i) piece_in(sums, piece)[i] = first ? values.at[i] : piece_in(sums, piece)[i] + values.at[i];
}

// The blocks that split K in a cluster finish a tile's chunks in turn.
INLINE u32 chunk_in_tile(Consumer consumer, int chunk) { return consumer.in_team() * CHUNKS + chunk; }
INLINE bool finishes_chunk(Consumer consumer, int chunk) { return chunk_in_tile(consumer, chunk) % CLUSTER_K == rank_k(); }

// Each block sends its part of a chunk into the stages of the block that finishes it, which are idle by then.
struct ClusterSum {
  static constexpr int CHUNK_PIECES = PIECES / CHUNKS, HALF_PIECES = CHUNK_PIECES >> GATED;
  static constexpr u32 PART_BYTES = CHUNK_PIECES * 128 * 16;
  static_assert(CLUSTER_K == 1 || ceil_div(TEAM * CHUNKS, CLUSTER_K) * CLUSTER_K * PART_BYTES <= PIPELINE_BYTES);
  u32 phase = 0;

  static INLINE void init() {
    if (CLUSTER_K > 1 && lane() < TEAM) mbarrier_init(SUM_BARRIERS + 8 * lane(), 1);
  }

  static constexpr int piece_of_chunk(int chunk, int i) {
    const int band = chunk / BAND_CHUNKS, half = i / HALF_PIECES, first = chunk % BAND_CHUNKS * HALF_PIECES + i % HALF_PIECES;
    return first + (GATED && SWAP ? (2 * band + half) * BAND_PIECES : band * BAND_PIECES + half * BAND_PIECES / 2);
  }

  static INLINE u32 slot(Consumer consumer, int chunk, u32 part, int i) {
    return (chunk_in_tile(consumer, chunk) / CLUSTER_K * CLUSTER_K + part) * PART_BYTES + (i * 128 + warpgroup_thread()) * 16;
  }

  INLINE void add(Sums& sums, Consumer consumer) {
    const u32 barrier = SUM_BARRIERS + 8 * consumer.index;
    u32 finished = 0;
    UNROLL for (int chunk = 0; chunk < CHUNKS; ++chunk) finished += finishes_chunk(consumer, chunk);
    if (warpgroup_thread() == 0) mbarrier_arrive_expecting(barrier, finished * CLUSTER_K * PART_BYTES);
    __syncwarp();
    cluster_sync();
    UNROLL for (int chunk = 0; chunk < CHUNKS; ++chunk) {
      const u32 finisher = chunk_in_tile(consumer, chunk) % CLUSTER_K * MULTICAST + multicast_rank();
      UNROLL for (int i = 0; i < CHUNK_PIECES; ++i)
        send_to_peer(slot(consumer, chunk, rank_k(), i), barrier, finisher, piece_of(sums, piece_of_chunk(chunk, i)));
    }
    mbarrier_wait(barrier, phase);
    phase ^= 1;
    UNROLL for (int chunk = 0; chunk < CHUNKS; ++chunk) {
      if (!finishes_chunk(consumer, chunk)) continue;
      UNROLL for (int part = 0; part < CLUSTER_K; ++part)
        UNROLL for (int i = 0; i < CHUNK_PIECES; ++i)
          add_piece(sums, piece_of_chunk(chunk, i), shared<Piece>(slot(consumer, chunk, part, i)), part == 0);
    }
  }
};

// Through global memory. Nobody waits: each unit leaves its sums in its own slot, and the last to arrive adds them all.
// Returns whether this warpgroup now holds the whole sum.
INLINE bool sum_over_units(Sums& sums, Consumer consumer, const Schedule& schedule, const Work& work) {
  if (work.first_unit == work.last_unit) return true;
  const u32 member = multicast_rank() * TEAM + consumer.in_team();
  // From one part to the next the unit or the tile goes up, so their sum names a slot.
  const auto slot = [&](int unit) {
    const u64 index = u64(unit + work.split_tile) * MULTICAST * TEAM + member;
    return static_cast<Piece*>(schedule.partial_sums) + index * PIECES * 128 + warpgroup_thread();
  };
  UNROLL for (int piece = 0; piece < PIECES; ++piece) slot(work.unit)[128 * piece] = piece_of(sums, piece);
  consumer.sync();
  bool last = false;
  if (warpgroup_thread() == 0) {
    fence_device();
    last = atomicAdd(&schedule.counters[work.split_tile * MULTICAST * TEAM + member], 1u) == u32(work.last_unit - work.first_unit);
    fence_device();
  }
  if (!barrier_any(WARPGROUP_BARRIER + consumer.index, 128, last)) return false;
  sums = {};
  constexpr int IN_FLIGHT = greater(8 / PIECES, 1);
  _Pragma("unroll IN_FLIGHT") for (int unit = work.first_unit; unit <= work.last_unit; ++unit)
    UNROLL for (int piece = 0; piece < PIECES; ++piece) add_piece(sums, piece, load_through_l2(slot(unit) + 128 * piece), false);
  return true;
}
