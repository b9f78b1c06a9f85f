// Adds the parts of split tiles with the whole GPU, after the product's kernel has left them in their slots.
// A block takes one piece of one warpgroup's sums. Its own warpgroups share out the parts, in a fixed way.
#pragma once
#include "epilogues/split_k.cuh"

extern "C" __global__ void __launch_bounds__(1024) add_parts(const __grid_constant__ Params params) {
  const u32 piece = blockIdx.x % PIECES, holder = blockIdx.x / PIECES, rank = holder / TEAM % MULTICAST;
  const u32 tile = holder / TEAM / MULTICAST, adders = blockDim.x / 128;
  const Consumer consumer = {holder % TEAM};
  Work work = whole_tile(params, tile);
  name_sharers(work, tile, params.schedule);
  move_to_tile_of(work, rank);
  allow_next_kernel();
  wait_for_previous_kernel();
  if (work.parts() == 1) return;

  Piece total = {};
  const auto add = [&](const Piece& part) { UNROLL for (int i = 0; i < PIECE_SUMS; ++i) total.at[i] += part.at[i]; };
  const auto* pieces = static_cast<const Piece*>(params.schedule.partial_sums) + 128 * piece + warpgroup_thread();
  _Pragma("unroll 8") for (u32 part = threadIdx.x / 128; part < work.parts(); part += adders)
    add(pieces[u64(part_slot(work, part, rank, consumer)) * PIECES * 128]);
  shared<Piece>(16 * threadIdx.x) = total;
  __syncthreads();
  if (threadIdx.x >= 128) return;
  for (u32 adder = 1; adder < adders; ++adder) add(shared<Piece>(16 * (128 * adder + threadIdx.x)));

  const Place place = {params.products[0], work, consumer, 0, int(piece / BAND_PIECES)};
  UNROLL for (int i = 0; i < PIECE_SUMS; ++i)
    if (const int sum = piece % BAND_PIECES * PIECE_SUMS + i; place.inside(sum))
      *place.address<Result, 0, true>(place.m(sum), place.n(sum)) = narrow<Result>(total.at[i]);
}
