// How TMA lays a matrix out in shared memory: strips of up to 128 bytes along the contiguous axis, one after the
// other, with each strip's 16-byte units permuted so that a column of eight rows covers all banks.
#pragma once
#include "ptx/shared.cuh"

// A strip never crosses a multiple of SEGMENT elements.
template <class T, int INNER, int OUTER, int SEGMENT = INNER> struct Swizzled {
  static constexpr int SEGMENT_BYTES = SEGMENT * sizeof(T);
  static constexpr int STRIP_BYTES = lesser(SEGMENT_BYTES & -SEGMENT_BYTES, 128);
  static constexpr int STRIP = STRIP_BYTES / sizeof(T);
  static constexpr int BYTES = INNER * OUTER * sizeof(T);

  // Where a TMA box or an MMA operand starts. The hardware permutes by address, so `outer` is a multiple of 8.
  static constexpr u32 origin(u32 inner, u32 outer) {
    return (inner / STRIP * OUTER + outer) * STRIP_BYTES + inner % STRIP * sizeof(T);
  }

  static INLINE u32 offset(u32 inner, u32 outer) {
    const u32 permutation = outer % 8 * STRIP_BYTES / 128 * 16;
    return (inner / STRIP * OUTER + outer) * STRIP_BYTES + (inner % STRIP * sizeof(T) ^ permutation);
  }
};
