#pragma once

// What the host and the GPU both know of 4-bit values: their fragment order, and NormalFloat4's table.

#include "cuda/device/common/basics.hpp"

namespace gemmsmith::device {

/// Fragment order permutes each aligned run of this many elements, which is 16 bytes. Word q of a run then has the
/// eight k that thread q of a quad gives to two tensor-core instructions, with the halves of a pair 16 bits apart.
constexpr int fragment_run = 32;

/// Where an element lies in fragment order. Both count from the start of any run. Nibble 0 is the low half of byte 0.
template <class Index>
GEMMSMITH_SHARED Index fragment_nibble(Index element) {
  const Index i = element >> 3 & 3, q = element >> 1 & 3, h = element & 1;
  return (element & ~Index{fragment_run - 1}) + 8 * q + 4 * h + i;
}

/// The value of a code from 0 to 15: QLoRA's quantiles of the normal distribution, in float32.
GEMMSMITH_SHARED float normal_float4(int code) {
  constexpr float values[] = {-1.0F,
                              -0.6961928009986877F,
                              -0.5250730514526367F,
                              -0.39491748809814453F,
                              -0.28444138169288635F,
                              -0.18477343022823334F,
                              -0.09105003625154495F,
                              0.0F,
                              0.07958029955625534F,
                              0.16093020141124725F,
                              0.24611230194568634F,
                              0.33791524171829224F,
                              0.44070982933044434F,
                              0.5626170039176941F,
                              0.7229568362236023F,
                              1.0F};
  return values[code];
}

/// The code of the nearest value: the lower one at a float32 midpoint, and that of 0 for NaN.
GEMMSMITH_SHARED int to_normal_float4(float value) {
  const float x = value == value ? value : 0;
  int code = 0;
  for (int i = 0; i < 15; ++i) code += x > (normal_float4(i) + normal_float4(i + 1)) / 2 ? 1 : 0;
  return code;
}

}  // namespace gemmsmith::device
