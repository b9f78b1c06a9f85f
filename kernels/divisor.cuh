// Division of numbers below 2^31 by a run-time constant, as a multiplication that the host has prepared.
#pragma once

struct Divisor {
  u32 value, multiplier, shift;

  // Returns the remainder, and leaves the quotient in `index`.
  INLINE u32 take_from(u32& index) const {
    const u32 quotient = u64(index) * multiplier >> shift, remainder = index - quotient * value;
    index = quotient;
    return remainder;
  }
};
