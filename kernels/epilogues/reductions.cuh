// Sums and maxima over rows, columns or both. Each warp writes what it found in a chunk to a slot of its own, and
// passes/reduce.cuh combines the slots in a fixed order.
#pragma once
#include "epilogues/slice_math.cuh"

template <class Reduce, int TENSOR, bool OVER_M, bool OVER_N> struct ReducedOutput {
  Compute row_totals[2];

  // Groups start anywhere, so two may share a run of 16 rows: adding the group keeps their slots apart.
  static INLINE void store(const Place& place, int i, Compute total) {
    const Tensor& slots = place.product.tensors[TENSOR];
    const int m = OVER_M ? place.m(i) / 16 + RAGGED_M * place.work.batch : place.m(i);
    const int n = OVER_N ? place.chunk_n() / CHUNK_N + RAGGED_N * place.work.batch : place.n(i);
    if (place.blank() && ((OVER_M && RAGGED_M) || (OVER_N && RAGGED_N))) return;
    if (place.inside(i)) place.start_of<Compute>(slots)[m * slots.stride_m + n * slots.stride_n] = place.blank() ? 0 : total;
  }

  template <class From> INLINE void write(const Place& place, const Fragment<From>& values) {
    const Values counted = each([&](int i) { return place.inside(i) ? Compute(values.at[i]) : Reduce::identity(); });
    if (OVER_N && place.column % CHUNK_N == 0) row_totals[0] = row_totals[1] = Reduce::identity();
    UNROLL for (int i = 0; i < SLICE_VALUES; ++i) {
      if constexpr (OVER_N) row_totals[i / 2 % 2] = Reduce::combine(row_totals[i / 2 % 2], counted.at[i]);
      else if (i % 4 < 2) {
        const Compute total = along_column<Reduce>(Reduce::combine(counted.at[i], counted.at[i + 2]));
        if (lane() < 4) store(place, i, total);
      }
    }
  }

  INLINE void flush(const Place& place) {
    if constexpr (OVER_M && OVER_N) {
      const Compute total = across_lanes<Reduce, 1, 32>(Reduce::combine(row_totals[0], row_totals[1]));
      if (lane() == 0) store(place, 0, total);
    } else if constexpr (OVER_N) {
      UNROLL for (int half = 0; half < 2; ++half) {
        const Compute total = along_row<Reduce>(row_totals[half]);
        if (lane() % 4 == 0) store(place, 2 * half, total);
      }
    }
  }
};
