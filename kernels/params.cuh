// The kernel's argument. autotune/builder/params.py mirrors it, and the build asserts every offset.
// M and N are the kernel's own: under SWAP the host has exchanged the factors and transposed all the rest.
#pragma once
#include "divisor.cuh"

// An operand or output of the epilogue, with strides in elements.
struct Tensor {
  void* pointer;  // null for a scalar that the host gives as `value`
  i64 stride_m, stride_n, stride_batch;
  double value;
};

// One index spread over up to four axes of a strided tensor, the fastest first.
struct Fold {
  i64 strides[4];
  Divisor extents[3];
};

// How a convolution's indices map to its arrays. Spatial axes come fastest first.
struct Geometry {
  Divisor outputs[3], taps[3], strips;  // `strips` of 128 bytes hold one tap's channels
  int strides[3], dilations[3], lower[3];
  int strip_count;
  int first_tap, tap_steps[3];     // along the third axis of the filter's map
  int group_channels, group_rows;  // from one group to the next, in the image and in the filter
};

struct Product {
  TensorMap map_a, map_b;
  TensorMap tensor_maps[TENSOR_MAPS];
  Tensor tensors[TENSORS];
  Tensor scales_a, scales_b;  // block scales: stride_m steps along the factor's rows, stride_n along K
  Fold folds[FOLDS];          // along M, then along N, for each tensor
  Geometry geometry;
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
  int l2_prefetch, prefetches_a;  // K tiles of one factor to fetch while the previous kernel ends
};

struct Params {
  Product products[PRODUCTS];
  Schedule schedule;
};
