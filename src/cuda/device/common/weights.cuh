#pragma once

// What kernels know of their operands, and the loading of weights straight into registers.

#include "cuda/device/common/math.cuh"

namespace gemmsmith::device {

/// What every kernel that multiplies knows of its operands.
template <class C>
concept OperandsConfig = requires {
  has<typename C::Activation, typename C::Weight, typename C::Wide>();  // A and B in memory, and B once expanded.
  has<typename C::Partial, typename C::Sum>();                          // The tensor cores' sums, and the totals.
  has(C::panels, C::interleave);          // B's panels, and the adjacent columns of one that make a base column.
  has(C::operand_bytes, C::stage_depth);  // The size of A's elements, and the k of one k step.
};

/// 16 bytes that are read once, or zeros.
GEMMSMITH_DEVICE uint4 load_weights(const void* from, bool exists) {
  uint4 words = {};
  asm volatile(
      "{.reg .pred p; setp.ne.u32 p, %5, 0; @p ld.global.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];}"
      : "+r"(words.x), "+r"(words.y), "+r"(words.z), "+r"(words.w)
      : "l"(from), "r"(u32{exists}));
  return words;
}

GEMMSMITH_DEVICE u32 word_of(const uint4& words, int index) {
  return index == 0 ? words.x : index == 1 ? words.y : index == 2 ? words.z : words.w;
}

/// The low halves of two words, or their high halves.
GEMMSMITH_DEVICE u32 halves_of(u32 first, u32 second, bool high) {
  return __byte_perm(first, second, high ? 0x7632 : 0x5410);
}

}  // namespace gemmsmith::device
