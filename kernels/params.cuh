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

// The terms of a convolution's sum that come from its filter; see loaders/real_terms.cuh. Strides are in elements.
struct RealTerms {
  const Factor *image, *filter;
  i64 image_strides[4], filter_stride, tap_stride;  // the image's spatial axes, then its batch
  Divisor taps[3], folds[3];                        // `folds` of the filter's taps make one of Geometry's,
  int fold_channels[3];                             // and lie this many channels apart
  int image_sizes[3];
  Divisor filters;  // of one group before it is joined, as are `channels`
  int channels, tap_count;
};

// What threads gather from, where TMA would have a tiled map. Strides are in bytes.
struct Lines {
  const u8* start;
  i64 stride, stride_batch;
  u32 length, count;
};

// And where it would have an im2col map. Strides are in units of 16 bytes: the spatial axes', then the batch's.
struct Image {
  const u8* start;
  const void *scale, *bias;  // of the input activation; null if a pass has applied it
  u32 strides[4], sizes[3], channels;
  int affine_is_factor;  // scale and bias have the factors' type, not the epilogue's
};

// Of a factor a that is realigned in shared memory, in elements: from the maps' address to its first line, and on to the next.
struct Skew { int lead, pitch, longer_classes; };

struct Product {
  union { TensorMap map_a; Lines lines_a; Image image_a; };
  union { TensorMap map_b; Lines lines_b; Image image_b; };
  TensorMap tensor_maps[TENSOR_MAPS];
  Tensor tensors[TENSORS];
  Tensor scales_a, scales_b;  // block scales: stride_m steps along the factor's rows, stride_n along K
  Fold folds[FOLDS];          // along M, then along N, for each tensor
  Geometry geometry;
  Skew skew;
#ifdef STRUCTURAL_ZEROS
  RealTerms real_terms;
#endif
  int m, n, k;                // m and n are the output's; a gated factor has twice as many rows
  int a_is_batched, b_is_batched;
};

struct Schedule {
  const int* offsets;  // where each group ends
  u32* counters;       // zeroed before the launch
  void* partial_sums;
  int tiles_m, tiles_n, k_tiles;  // in whole clusters
  int batches;                    // or groups
  int along_n, along_batch, swizzle;
  int split_tiles, split_units;  // stream-K shares the first split_tiles among split_units
  int l2_prefetch, prefetches_a;  // K tiles of one factor to fetch while the previous kernel ends
};

struct Params {
  Product products[PRODUCTS];
  Schedule schedule;
};
