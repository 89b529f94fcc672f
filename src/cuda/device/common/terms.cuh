#pragma once

// A float32 as three *terms* of bfloat16, whose sum is exactly 2^24 times that number. The factor makes subnormals
// normal, and keeps every last term within bfloat16's range. A number of 2^103 or more has no such terms.

#include "cuda/device/common/math.cuh"
#include "cuda/device/common/parameters.hpp"

namespace gemmsmith::device {

constexpr float term_scale = 0x1p24F;

/// Each word gets a term of `low` and one of `high`, the greatest first. Without terms, a number gives some NaN.
GEMMSMITH_DEVICE void find_terms(float low, float high, u32 (&pairs)[float_terms]) {
  low *= term_scale;
  high *= term_scale;
#pragma unroll
  for (u32& pair : pairs) {
    pair = bfloat16::pack(__float_as_uint(low), __float_as_uint(high));
    low -= __uint_as_float(bfloat16::low_word(pair));
    high -= __uint_as_float(bfloat16::high_word(pair));
  }
}

/// Terms in memory lose nothing. Those of a number that has none are NaN, and then the two halves of its bits. Its
/// exponent starts with three ones, which leaves room to keep either half from being a NaN that a store would change.
GEMMSMITH_DEVICE void store_terms(float number, u32* words) {
  u32 pairs[float_terms];
  find_terms(0, number, pairs);
  const u32 bits = __float_as_uint(number);
  const bool has_terms = fabsf(number) < 0x1p103F;
  words[0] = has_terms ? pairs[0] & 0xFFFF0000 : 0x7FFF0000;
  words[1] = has_terms ? pairs[1] & 0xFFFF0000 : bits & 0x9FFF0000 | (bits & 0x4000) << 15;
  words[2] = has_terms ? pairs[2] & 0xFFFF0000 : (bits & 0xBFFF) << 16;
}

GEMMSMITH_DEVICE float from_stored_terms(u32 first, u32 second, u32 third) {
  const auto real = [](u32 term) { return __uint_as_float(term << 16); };
  if (real(first) == real(first)) return (real(third) + real(second) + real(first)) * (1 / term_scale);
  return __uint_as_float((second | 0x6000) << 16 | third | (second & 0x2000) << 1);
}

}  // namespace gemmsmith::device
