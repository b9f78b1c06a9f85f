// Copies a factor that TMA or the tensor cores cannot read into aligned lines. The builder defines Element.
#pragma once
#include "ptx/control.cuh"
#include "ptx/shared.cuh"
#include "words.cuh"

struct Repack {
  const Element* from;
  Element* to;                                   // [batches, outer, pitch]
  i64 stride_inner, stride_outer, stride_batch;  // of `from`
  u32 inner, outer, pitch;
  u32 blocks, batch_blocks;
};

struct RepackParams { Repack jobs[2]; };

constexpr int THREADS = 256, PIECE = 16 / sizeof(Element), PIECES_PER_THREAD = 4, SQUARE = 64;

// Reads aligned units and shifts them. Each unit read holds a wanted byte, so none leaves the array's pages.
// What lands in the padding does not matter: the tensor map ends before it.
INLINE void realign(const Repack& job, const Element* from, Element* to, u32 block) {
  const u32 line_pieces = job.pitch / PIECE;
  const u64 first = u64(block) * THREADS * PIECES_PER_THREAD;
  const u32 first_line = first / line_pieces, first_piece = first - u64(first_line) * line_pieces;
  const auto line_of = [&](u32 piece) { return first_line + (first_piece + piece) / line_pieces; };
  const auto start_of = [&](u32 piece) { return (first_piece + piece) % line_pieces * PIECE; };
  Words low[PIECES_PER_THREAD] = {}, high[PIECES_PER_THREAD] = {};
  u32 skews[PIECES_PER_THREAD];
  // While the previous kernel ends. L2 is coherent, so that is harmless even if it still writes.
  if (const u32 piece = PIECES_PER_THREAD * threadIdx.x; line_of(piece) < job.outer)
    prefetch_to_l2(from + line_of(piece) * job.stride_outer + lesser(start_of(piece), job.inner - 1));
  wait_for_previous_kernel();
  UNROLL for (int i = 0; i < PIECES_PER_THREAD; ++i) {
    const u32 line = line_of(i * THREADS + threadIdx.x), start = start_of(i * THREADS + threadIdx.x);
    const u8* source = reinterpret_cast<const u8*>(from + line * job.stride_outer + start);
    const u32 wanted_bytes = line < job.outer && start < job.inner ? lesser<u32>(job.inner - start, PIECE) * sizeof(Element) : 0;
    skews[i] = u64(source) % 16;
    const Words* aligned = reinterpret_cast<const Words*>(source - skews[i]);
    if (wanted_bytes) low[i] = aligned[0];
    if (skews[i] + wanted_bytes > 16) high[i] = aligned[1];
  }
  UNROLL for (int i = 0; i < PIECES_PER_THREAD; ++i)
    if (const u64 piece = first + i * THREADS + threadIdx.x; piece < u64(job.outer) * line_pieces)
      reinterpret_cast<Words*>(to)[piece] = straddling(low[i], high[i], skews[i]);
}

// Any strides: reads a square along the outer axis and writes it along the inner one.
INLINE void transpose(const Repack& job, const Element* from, Element* to, u32 block) {
  constexpr int ROW_BYTES = SQUARE * sizeof(Element) + greater<int>(4, sizeof(Element));  // padded against bank conflicts
  const u32 squares = ceil_div(job.inner, SQUARE), inner = block % squares * SQUARE, outer = block / squares * SQUARE;
  const u32 fast = threadIdx.x % SQUARE, first_slow = threadIdx.x / SQUARE;
  Element held[SQUARE * SQUARE / THREADS] = {};
  wait_for_previous_kernel();
  UNROLL for (int i = 0; i < SQUARE * SQUARE / THREADS; ++i)
    if (const u32 slow = first_slow + i * (THREADS / SQUARE); inner + slow < job.inner && outer + fast < job.outer)
      held[i] = from[(inner + slow) * job.stride_inner + (outer + fast) * job.stride_outer];
  UNROLL for (int i = 0; i < SQUARE * SQUARE / THREADS; ++i)
    shared<Element>((first_slow + i * (THREADS / SQUARE)) * ROW_BYTES + fast * sizeof(Element)) = held[i];
  __syncthreads();
  UNROLL for (int i = 0; i < SQUARE * SQUARE / THREADS; ++i)
    if (const u32 slow = first_slow + i * (THREADS / SQUARE); inner + fast < job.inner && outer + slow < job.outer)
      to[u64(outer + slow) * job.pitch + inner + fast] = shared<Element>(fast * ROW_BYTES + slow * sizeof(Element));
}

extern "C" __global__ void __launch_bounds__(THREADS) repack(const __grid_constant__ RepackParams params) {
  const bool second = blockIdx.x >= params.jobs[0].blocks;
  const Repack& job = params.jobs[second];
  const u32 block = blockIdx.x - (second ? params.jobs[0].blocks : 0), batch = block / job.batch_blocks;
  const Element* from = job.from + batch * job.stride_batch;
  Element* to = job.to + u64(batch) * job.outer * job.pitch;
  allow_next_kernel();
  if (job.stride_inner == 1) realign(job, from, to, block % job.batch_blocks);
  else transpose(job, from, to, block % job.batch_blocks);
}
