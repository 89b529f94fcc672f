#pragma once

// The scale of a block that is being quantized. The CPU follows the same formulas, to the same bits.

#include "math.cuh"

namespace gemmsmith::device {

template <class Element>
class BlockScale {
 public:
  GEMMSMITH_DEVICE explicit BlockScale(float value = 1) : value_(value), inverse_(divide(1, value)) {}

  /// The scale that takes `extent`, or `floor` if that is more, to `limit`.
  static GEMMSMITH_DEVICE BlockScale fitting(float extent, float floor, bool power_of_two,
                                             float limit = Element::largest) {
    const float scale = divide(maximum(extent, floor), limit);
    const float raised = __uint_as_float((__float_as_uint(scale) + 0x7FFFFF) & 0x7F800000);
    return BlockScale(power_of_two && scale == scale ? raised : scale);
  }

  GEMMSMITH_DEVICE float value() const { return value_; }

  /// The word that `Element` stores for `x`. A float is multiplied by the inverse, and an integer is a true quotient.
  GEMMSMITH_DEVICE u32 word_of(float x) const {
    const float estimate = x * inverse_;
    if constexpr (Element::is_integer) {
      return __float2int_rn(fmaf(fmaf(-value_, estimate, x), inverse_, estimate));
    } else {
      return __float_as_uint(estimate);
    }
  }

 private:
  float value_;
  float inverse_;
};

}  // namespace gemmsmith::device
