// The ways in which threads meet.
#include "machine.h"

constexpr u64 MBARRIER_MARK = 0x7ff8'7fc0'7fff'7f7f;  // its bytes in shared memory, so that overwriting it shows

void mbarrier_init(u32 barrier, u32 arrivals) {
  REQUIRE(arrivals && arrivals < 1 << 20, "an mbarrier cannot count %u arrivals", arrivals);
  shared<u64>(barrier) = MBARRIER_MARK;
  warp->block->mbarriers[barrier] = {0, int(arrivals), int(arrivals), 0};
}

static Mbarrier& mbarrier_at(u32 barrier, u32 rank) {
  REQUIRE(!memcmp(shared_at(barrier, 8, 8, rank), &MBARRIER_MARK, 8), "no initialised mbarrier lies at %u", barrier);
  return (rank == OWN_RANK ? *warp->block : blocks[rank]).mbarriers[barrier];
}

static void update(u32 barrier, u32 rank, int arrivals, int bytes) {
  Mbarrier& state = mbarrier_at(barrier, rank);
  state.pending -= arrivals, state.bytes += bytes;
  REQUIRE(state.pending >= 0, "the mbarrier at %u had too many arrivals", barrier);
  REQUIRE(std::abs(state.bytes) < 1 << 20, "the mbarrier at %u cannot count %d bytes", barrier, state.bytes);
  if (!state.pending && !state.bytes) state.parity ^= 1, state.pending = state.arrivals;
}

void mbarrier_arrive_expecting(u32 barrier, u32 bytes, u32 rank) { update(barrier, rank, 1, bytes); }
void complete_bytes(u32 barrier, u32 bytes, u32 rank) { update(barrier, rank, 0, -bytes); }
void mbarrier_wait_parity(u32 barrier, u32 parity) { sleep_while(mbarrier_at(barrier, OWN_RANK).parity, parity, "mbarrier wait"); }

// Named barriers count whole warps. No count means all that have not exited.
void barrier_arrive(int id, int threads, bool vote) {
  REQUIRE(u32(id) < 16 && threads % 32 == 0, "there is no barrier %d of %d threads", id, threads);
  if (!converge("bar", &vote)) return;
  Barrier& barrier = warp->block->barriers[id];
  REQUIRE(!barrier.arrived || barrier.expected == u32(threads), "barrier %d was given two thread counts", id);
  for (u32 lane = 0; lane < 32; ++lane) barrier.votes |= !warp->lanes[lane].exited && operands_of<bool>(lane);
  warp->barrier_generation = barrier.generation, barrier.expected = threads, barrier.arrived += 32;
  barrier.release_at(threads ? threads : 32 * warp->block->live_warps);
}

bool barrier_any(int id, int threads, bool vote) {
  barrier_arrive(id, threads, vote);
  sleep_while(warp->block->barriers[id].generation, warp->barrier_generation, "named barrier");
  return warp->block->barriers[id].any;
}

void cluster_barrier() {
  const u32 generation = cluster_meeting.generation;
  ++cluster_meeting.arrived, cluster_meeting.release_at(live_threads);
  sleep_while(cluster_meeting.generation, generation, "cluster barrier");
}

void __syncthreads() { barrier_sync(0, 0); }
void __syncwarp() { converge("__syncwarp"); }
bool elect_one() { return converge("elect"), threadIdx.x % 32 == 0; }
void wait_for_previous_kernel() { warp->follows_previous_kernel = true; }

void setmaxnreg() {
  REQUIRE((threadIdx.x | 127) < blockDim.x, "setmaxnreg needs a whole warpgroup");
  converge("setmaxnreg");
}

void shuffle(u32 mask, void* value, u32 bytes, u32 from_lane) {
  REQUIRE(mask == ~0u && bytes <= 8, "only whole warps' shuffles of up to 8 bytes are modelled");
  struct Exchange { u64 given, taken; u32 from_lane; } mine = {0, 0, from_lane};
  memcpy(&mine.given, value, bytes);
  if (converge("shfl", &mine))
    for (u32 lane = 0; lane < 32; ++lane) {
      Exchange& exchange = operands_of<Exchange>(lane);
      exchange.taken = operands_of<Exchange>(exchange.from_lane).given;
    }
  memcpy(value, &mine.taken, bytes);
}

u32 atomicAdd(u32* address, u32 value) {
  REQUIRE(warp->follows_previous_kernel, "an atomic ran before the wait for the previous kernel");
  return std::exchange(*address, *address + value);
}
