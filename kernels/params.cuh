// The kernel's argument. autotune/builder/params.py mirrors it, and the build asserts every offset.
// M and N are the kernel's own: under SWAP the host has exchanged the factors and transposed all the rest.
#pragma once

// An operand or output of the epilogue, with strides in elements.
struct Tensor {
  void* pointer;  // null for a scalar that the host gives as `value`
  i64 stride_m, stride_n, stride_batch;
  double value;
};

// One index spread over up to four axes of a permuted output, the fastest first.
struct Fold {
  i64 strides[4];
  u32 extents[3], multipliers[3], shifts[3];  // i / extent = (i * multiplier) >> shift for i below 2^31
};

struct Product {
  TensorMap map_a, map_b;
  TensorMap tensor_maps[TENSOR_MAPS];
  Tensor tensors[TENSORS];
  Tensor scales_a, scales_b;  // block scales: stride_m steps along the factor's rows, stride_n along K
  Fold folds[FOLDS];          // along M, then along N, for each matrix output
  int m, n, k;                // m and n are the output's; a gated factor has twice as many rows
  int a_is_batched, b_is_batched;
};

struct Schedule {
  const int* offsets;  // where each group ends
  u32* counters;       // zeroed before the launch
  void* partial_sums;
  int tiles_m, tiles_n, k_tiles;  // in whole clusters
  int batches;                    // or groups
  int along_n, swizzle;
  int split_tiles, split_units;  // stream-K shares the first split_tiles among split_units
  int l2_prefetch;               // K tiles of the weights to fetch while the previous kernel ends
};

struct Params {
  Product products[PRODUCTS];
  Schedule schedule;
};
