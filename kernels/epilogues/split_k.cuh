// Adds up the parts of a tile whose K was shared out. All ways add in K order, so results repeat bit for bit.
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

INLINE void add_piece(Sums& sums, int piece, const Piece& values) {
  UNROLL for (int i = 0; i < PIECE_SUMS; ++i) piece_in(sums, piece)[i] += values.at[i];
}

// The teams of a block add their sums in its stages, which must be idle. Returns whether this one holds the total.
INLINE bool sum_over_teams(Sums& sums, Consumer consumer) {
  const auto slot = [&](int team, int piece) { return (((team - 1) * PIECES + piece) * TEAM * 128 + threadIdx.x % (TEAM * 128)) * 16; };
  __syncthreads();
  if (consumer.along_k())
    UNROLL for (int piece = 0; piece < PIECES; ++piece) shared<Piece>(slot(consumer.along_k(), piece)) = piece_of(sums, piece);
  __syncthreads();
  if (consumer.along_k()) return false;
  ROLLED for (int team = 1; team < TEAM_K; ++team)
    UNROLL for (int piece = 0; piece < PIECES; ++piece) add_piece(sums, piece, shared<Piece>(slot(team, piece)));
  return true;
}

// The blocks that split K in a cluster finish a tile's chunks in turn.
INLINE bool finishes_chunk(Consumer consumer, int chunk) { return (consumer.in_team() * CHUNKS + chunk) % CLUSTER_K == rank_k(); }

// Through the blocks' own stages, which are idle by now. A second cluster barrier must precede their next use.
// Reading a peer's sums measures faster than sending them with st.async.
INLINE void sum_over_cluster(Sums& sums, Consumer consumer) {
  const auto slot = [&](int piece) { return (piece * TEAM * 128 + threadIdx.x) * 16; };
  barrier_sync(TEAM_BARRIER, 128 * TEAM);
  UNROLL for (int piece = 0; piece < PIECES; ++piece) shared<Piece>(slot(piece)) = piece_of(sums, piece);
  fence_for_copy_engine();
  cluster_sync_shared();
  UNROLL for (int chunk = 0; chunk < CHUNKS; ++chunk) {
    if (!finishes_chunk(consumer, chunk)) continue;
    const auto for_each_piece = [&](auto visit) {
      UNROLL for (int piece = 0; piece < PIECES; ++piece) {
        const int band = piece / BAND_PIECES >> (GATED && SWAP), column = piece % BAND_PIECES * PIECE_SUMS * 2 % OUT_COLUMNS;
        if (band * BAND_CHUNKS + column / CHUNK_N == chunk) visit(piece);
      }
    };
    for_each_piece([&](int piece) { UNROLL for (int i = 0; i < PIECE_SUMS; ++i) piece_in(sums, piece)[i] = 0; });
    constexpr int IN_FLIGHT = greater(16 * CHUNKS / PIECES, 1);  // more would spill
    _Pragma("unroll IN_FLIGHT") for (int part = 0; part < CLUSTER_K; ++part)
      for_each_piece([&](int piece) { add_piece(sums, piece, load_from_peer<Piece>(slot(piece), part * MULTICAST + multicast_rank())); });
  }
}

// From one part to the next the unit or the tile goes up, so their sum names a slot.
INLINE u32 part_slot(const Work& work, u32 part, u32 rank, Consumer consumer) {
  return ((work.first_unit + part + work.split_tile) * MULTICAST + rank) * TEAM + consumer.in_team();
}

// Through global memory. Nobody waits: each unit leaves its sums in its own slot, and the last to arrive adds them,
// unless passes/add_parts.cuh does.
// One warpgroup reads slowly, so many units are added as a fixed tree, FAN_IN neighbours at a time.
// Returns whether this warpgroup now holds the whole sum.
INLINE bool sum_over_units(Sums& sums, Consumer consumer, const Schedule& schedule, const Work& work) {
  const auto slot_of = [&](u32 part) { return part_slot(work, part, multicast_rank(), consumer); };
  // Otherwise each piece gets an address of its own, for which a kernel that gathers has no registers.
  const auto thread = [] { return GATHERS ? whole(warpgroup_thread()) : warpgroup_thread(); };
  const auto sums_of = [&](u32 part) { return static_cast<Piece*>(schedule.partial_sums) + u64(slot_of(part)) * PIECES * 128 + thread(); };
  const u32 parts = work.parts();
  u32 part = work.unit - work.first_unit;
  ROLLED for (u32 level = 0, step = 1; step < parts; ++level, step *= FAN_IN) {
    const u32 first = part - part % (step * FAN_IN), end = lesser(first + step * FAN_IN, parts);
    if (!SUM_PASS && first + step >= end) continue;
    UNROLL for (int piece = 0; piece < PIECES; ++piece) sums_of(part)[128 * piece] = piece_of(sums, piece);
    if constexpr (SUM_PASS) return false;
    consumer.sync();
    bool last = false;
    if (warpgroup_thread() == 0) {
      fence_device();
      last = first + (atomicAdd(&schedule.counters[slot_of(first) * SUM_LEVELS + level], 1u) + 1) * step >= end;
      fence_device();
    }
    if (!barrier_any(WARPGROUP_BARRIER + consumer.index, 128, last)) return false;
    sums = {};
    constexpr int IN_FLIGHT = greater(8 / PIECES, 1);
    _Pragma("unroll IN_FLIGHT") for (u32 other = first; other < end; other += step)
      UNROLL for (int piece = 0; piece < PIECES; ++piece) add_piece(sums, piece, load_through_l2(sums_of(other) + 128 * piece));
    part = first;
  }
  return true;
}
