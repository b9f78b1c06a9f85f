// Who is who in a block and its cluster, and which sums a thread holds.
#pragma once
#include "ptx/barriers.cuh"
#include "schedulers/work.cuh"

constexpr int MULTICAST = CLUSTER_M * CLUSTER_N, CLUSTER = MULTICAST * CLUSTER_K;
// A team of warpgroups shares one tile, side by side along M and N. TEAM_K teams share out each of its K tiles.
constexpr int TEAM = PINGPONG ? 1 : CONSUMERS / TEAM_K, TEAM_M = TEAM / TEAM_N;
// A warpgroup sums BANDS bands of 64 x COLUMNS, and each of its warps 16 rows of every band.
constexpr int BANDS = TILE_M / 64 / TEAM_M, COLUMNS = TILE_N / TEAM_N, BAND_SUMS = COLUMNS / 2;

// Every mainloop leaves its sums as wgmma does: sum i of a band lies at (fragment_row(i), fragment_column(i)).
struct Sums { Sum at[BANDS][BAND_SUMS]; };

// Each consumer has a warpgroup barrier, and each of a pair a turn barrier.
enum NamedBarrier { TEAM_BARRIER = 1, WARPGROUP_BARRIER = 2, TURN_BARRIER = 4, REALIGN_BARRIER = 6 };

INLINE u32 lane() { return threadIdx.x % 32; }
// Warp w reaches only the quarter w % 4 of tensor memory's lanes, where a band of a team of two lies in two quarters.
// So there the first consumer is warps 0, 4, 1 and 5, and the second is warps 2, 6, 3 and 7.
constexpr bool TENSOR_MEMORY = TENSOR_COLUMNS > 0, INTERLEAVED_WARPS = TENSOR_MEMORY && TEAM == 2;
INLINE u32 consumer_of(u32 warp) { return INTERLEAVED_WARPS ? warp % 4 / 2 : warp / 4; }
INLINE u32 warpgroup_thread() { return INTERLEAVED_WARPS ? threadIdx.x / 32 % 2 * 64 + threadIdx.x / 128 * 32 + lane() : threadIdx.x % 128; }
INLINE u32 fragment_row(u32 i) { return warpgroup_thread() / 32 * 16 + lane() / 4 + i / 2 % 2 * 8; }
INLINE u32 fragment_column(u32 i) { return i / 4 * 8 + lane() % 4 * 2 + i % 2; }

INLINE u32 cluster_rank() { return blockIdx.x % CLUSTER; }
INLINE u32 multicast_rank() { return blockIdx.x % MULTICAST; }
INLINE u32 rank_m() { return multicast_rank() % CLUSTER_M; }
INLINE u32 rank_n() { return multicast_rank() / CLUSTER_M; }
INLINE u32 pair_rank() { return blockIdx.x % PAIR; }  // PAIR is 2 where two blocks share each MMA
INLINE u32 rank_k() { return cluster_rank() / MULTICAST; }

struct Consumer {
  u32 index;

  INLINE u32 in_team() const { return TEAM == 1 ? 0 : TEAM_K > 1 ? index % TEAM : index; }
  INLINE u32 along_m() const { return TEAM_N > 1 ? in_team() % TEAM_M : in_team(); }
  INLINE u32 along_n() const { return TEAM_N > 1 ? in_team() / TEAM_M : 0; }
  INLINE u32 along_k() const { return TEAM_K > 1 ? index / TEAM : 0; }
  INLINE u32 first_row() const { return along_m() * BANDS * 64; }
  INLINE u32 first_column() const { return along_n() * COLUMNS; }
  INLINE u32 first_k() const { return along_k() * (TILE_K / TEAM_K); }
  INLINE void sync() const { barrier_sync(WARPGROUP_BARRIER + index, 128); }

  // Two warpgroups can take the tensor cores in turns. The second passes once to begin with.
  INLINE void await_turn() const { barrier_sync(TURN_BARRIER + index, 256); }
  INLINE void pass_turn() const { barrier_arrive(TURN_BARRIER + 1 - index, 256); }
};

INLINE void move_to_tile_of(Work& work, u32 multicast_rank) {
  work.m += multicast_rank % CLUSTER_M * OUT_TILE_M;
  work.n += multicast_rank / CLUSTER_M * OUT_TILE_N;
}

// This block's part of its cluster's work.
INLINE Work block_share(Work work) {
  move_to_tile_of(work, multicast_rank());
  if constexpr (CLUSTER_K > 1) {
    work.k_begin = work.k_end * rank_k() / CLUSTER_K;
    work.k_end = work.k_end * (rank_k() + 1) / CLUSTER_K;
  }
  return work;
}
