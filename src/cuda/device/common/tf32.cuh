#pragma once

// The bits of float32 operands as the tensor cores take them. Those ignore the low 13.

#include "cuda/device/common/basics.hpp"

namespace gemmsmith::device {

GEMMSMITH_DEVICE u32 nearest_tf32(u32 bits) {
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
  return bits;
}

/// The nearest tf32, or in the last binade the next toward zero, which cannot overflow. An infinity gives 1 of its
/// sign and leaves the rest to the low term. As a high term, it would meet low terms that are 0 or of the other sign.
GEMMSMITH_DEVICE u32 high_tf32(u32 bits) {
  const float magnitude = fabsf(__uint_as_float(bits));
  return (magnitude < 0x1p127F ? bits + 0x1000 : bits) & (magnitude <= 0x1.FFFFFEp127F ? 0xFFFFE000 : 0xBFFFE000);
}

GEMMSMITH_DEVICE u32 low_tf32(u32 bits) {
  return __float_as_uint(__uint_as_float(bits) - __uint_as_float(high_tf32(bits)));
}

/// Orders numbers by magnitude, but with 0 last.
GEMMSMITH_DEVICE u32 size_key(u32 bits) { return 2 * bits - 1; }

/// Whether a number is too small for a high and a low term, as tf32 has nothing between 0 and 2^-136.
GEMMSMITH_DEVICE bool is_tiny(u32 key) { return key < size_key(__float_as_uint(0x1p-112F)); }

}  // namespace gemmsmith::device
