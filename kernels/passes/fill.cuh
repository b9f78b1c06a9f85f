// Resets counters and reduction slots in the stream. Unlike a memset it keeps the chain of dependent launches.
#pragma once
#include "ptx/control.cuh"

struct FillParams {
  u64* words;
  u64 count, value;
};

extern "C" __global__ void fill(const FillParams params) {
  allow_next_kernel();
  wait_for_previous_kernel();
  const u64 index = u64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (index < params.count) params.words[index] = params.value;
}
