#pragma once

// The scale of a block that is being quantized. The CPU follows the same formulas, to the same bits.

#include "cuda/device/common/math.cuh"

namespace gemmsmith::device {

template <class Element>
class BlockScale {
 public:
  /// Only the `quantize` kernel stores 4 bits, and it can afford the subroutine of an exact reciprocal.
  GEMMSMITH_DEVICE explicit BlockScale(float value = 1)
      : value_(value), inverse_(is_packed<Element> ? __frcp_rn(value) : divide(1, value)) {}

  /// The scale that takes `extent`, or `floor` if that is more, to `limit`. With no floor it is an MX scale.
  static GEMMSMITH_DEVICE BlockScale fitting(float extent, float floor, bool power_of_two,
                                             float limit = Element::largest) {
    if (floor == 0) return of_mx_block(extent, limit);
    const float scale = divide(maximum(extent, floor), limit);
    const float raised = __uint_as_float((__float_as_uint(scale) + 0x7FFFFF) & 0x7F800000);
    return BlockScale(power_of_two && scale == scale ? raised : scale);
  }

  /// NVFP4's: an e4m3, beside which each element has the scale `global`. It may be subnormal, so this divides in full.
  static GEMMSMITH_DEVICE BlockScale under(float global, float extent) {
    const float scale = rounded<float8_e4m3fn>(__fdiv_rn(extent, Element::largest * global));
    return {scale, scale * global == 0 ? 0 : __frcp_rn(scale * global)};
  }

  GEMMSMITH_DEVICE float value() const { return value_; }

  /// The word that `Element` stores for `x`. A float is multiplied by the inverse, and an integer is a true quotient.
  GEMMSMITH_DEVICE u32 word_of(float x, int zero_point = 0) const {
    const float estimate = x * inverse_;
    if constexpr (Element::is_integer || is_same<Element, int4_x2>) {
      const u32 integer = __float2int_rn(fmaf(fmaf(-value_, estimate, x), inverse_, estimate)) + u32(zero_point);
      return Element::is_integer ? integer : __float_as_uint(__int2float_rn(integer));
    } else {
      return __float_as_uint(estimate);
    }
  }

 private:
  GEMMSMITH_DEVICE BlockScale(float value, float inverse) : value_(value), inverse_(inverse) {}

  /// `extent / limit`, rounded up to a normal power of two. It is 0 if that quotient is, and infinity for NaN too. Both
  /// of those have the inverse 0.
  static GEMMSMITH_DEVICE BlockScale of_mx_block(float extent, float limit) {
    constexpr u32 least = 0x00800000, one = 0x3F800000, infinity = 0x7F800000;
    const u32 bits = __float_as_uint(extent);
    if (bits >= infinity) return {__uint_as_float(infinity), 0};
    // A subnormal's bits count steps of 2^-149, and half of one rounds to 0.
    if (bits <= static_cast<u32>(limit / 2)) return {0, 0};
    // The difference of two floats' bits has the exponent of their quotient, and a fraction of 0 only if that has.
    const u32 raised =
        (max(bits + one + (least - 1), __float_as_uint(limit) + least) - __float_as_uint(limit)) & infinity;
    return {__uint_as_float(raised), __uint_as_float(2 * one - raised)};
  }

  float value_;
  float inverse_;
};

}  // namespace gemmsmith::device
