#pragma once

// Conversions of fp8 in software, for GPUs before sm_89. They give the same bits as later GPUs' instructions.

#include "cuda/device/common/basics.hpp"

namespace gemmsmith::device {

/// The sum of two floats, all as their bits.
#ifdef __CUDACC__
GEMMSMITH_DEVICE u32 float_sum(u32 a, u32 b) { return __float_as_uint(__uint_as_float(a) + __uint_as_float(b)); }
#else
constexpr u32 float_sum(u32 a, u32 b) {
  return __builtin_bit_cast(u32, __builtin_bit_cast(float, a) + __builtin_bit_cast(float, b));
}
#endif

/// The e5m2 or e4m3 nearest to the float with these bits, with ties to even. It saturates, and NaN loses its sign.
template <bool has_wide_range>
GEMMSMITH_SHARED u8 float8_code(u32 word) {
  constexpr u32 infinity = 0x7F800000;
  constexpr u32 dropped = has_wide_range ? 21 : 20;
  constexpr u32 least_normal = has_wide_range ? 0x38800000 : 0x3C800000;
  constexpr u32 largest = has_wide_range ? 0x47600000 : 0x43E00000;
  const u32 unbounded = word & 0x7FFFFFFF;
  const u32 magnitude = unbounded < largest ? unbounded : largest;
  const u32 binade = (magnitude > least_normal ? magnitude : least_normal) & infinity;
  // The last bit of this sum is worth one step between the codes of the binade, so its low bits count those steps.
  const u32 steps = float_sum(magnitude, binade + (dropped << 23));
  const u32 code = steps + ((binade - least_normal) >> dropped);
  return unbounded > infinity ? 0x7F : code | (word >> 24 & 0x80);
}

/// Two float16 that are 256 times too small, from an e4m3 in the upper byte of each half. The lower bytes are 0.
GEMMSMITH_SHARED u32 small_halves_of_e4m3(u32 codes) {
  // The shift leaves the sign in the exponent's top bit, which only NaN is to have. NaN alone carries into it.
  const u32 shifted = codes >> 1;
  return (shifted | (codes & 0x80008000)) ^ ((shifted + 0x00800080) & 0x40004000);
}

}  // namespace gemmsmith::device
