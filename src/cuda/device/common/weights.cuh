#pragma once

// Expands narrow weights to 16 bits in registers, a 32-bit word at a time.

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

/// The scale byte that changes nothing.
constexpr u32 unit_scale = 127;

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

/// What a decoder may assume of a block's MX scale. Those of real weights are at most 2.
enum class Microscale : u8 { none, small, any };
constexpr u32 greatest_small_scale = 128;

/// For 8-bit elements. The pairs come in order.
template <class Element, class Wide, Microscale scale_kind>
class WeightDecoder {
 public:
  static constexpr int pairs = 2;

  GEMMSMITH_DEVICE explicit WeightDecoder(u32 scale) : scale_(__uint_as_float(float8_e8m0fnu::to_word(scale))) {}

  GEMMSMITH_DEVICE u32 pair(u32 word, int index) const {
    const u16 codes = word >> 16 * index;
    if constexpr (is_same<Wide, float16> && !Element::is_integer) {
      return Element::widened(codes);
    } else {
      return Wide::pack(real(Element::low_word(codes)), real(Element::high_word(codes)));
    }
  }
  GEMMSMITH_DEVICE u32 neighbours(u32 word, int index) const { return pair(word, index); }

 private:
  GEMMSMITH_DEVICE u32 real(u32 word) const {
    const float value = Element::is_integer ? static_cast<int>(word) : __uint_as_float(word);
    return __float_as_uint(scale_kind != Microscale::none ? value * scale_ : value);
  }

  float scale_;
};

/// For MXFP4. Pair i has the elements i and i + 4, which lie 16 bits apart to begin with.
template <Microscale scale_kind>
class WeightDecoder<float4_e2m1fn_x2, bfloat16, scale_kind> {
 public:
  static constexpr int pairs = 4;

  /// With its bits in a bfloat16's places an element is 2^126 times too small. That and a large scale take two factors.
  GEMMSMITH_DEVICE explicit WeightDecoder(u32 scale)
      : first_(twice(126) + twice(scale_kind == Microscale::any ? min(scale, greatest_small_scale) : scale)),
        second_(scale == 255 ? ~0U : twice(max(scale, greatest_small_scale) - 1)) {}

  GEMMSMITH_DEVICE u32 pair(u32 word, int index) const {
    const int place = index % 2 * 4;
    return expand(word >> index / 2 * 8 & 0x000F000F << place, place);
  }

  /// The elements 2i and 2i + 1, for a little more work. Selector 8 spreads a sign bit, which is zero.
  GEMMSMITH_DEVICE u32 neighbours(u32 word, int index) const {
    u32 nibbles;
    asm("prmt.b32 %0, %1, %2, %3;"
        : "=r"(nibbles)
        : "r"(word & 0x0F0F0F0F), "r"(word >> 4 & 0x0F0F0F0F), "r"(0x8480 + 0x0101 * index));
    return expand(nibbles, 0);
  }

 private:
  /// One multiplication shifts each half's nibble from `place` both to the sign's place and to the magnitude's.
  GEMMSMITH_DEVICE u32 expand(u32 nibbles, int place) const {
    const u32 scaled = times(nibbles * (0x1040 >> place) & 0x81C081C0, first_);
    return scale_kind == Microscale::any ? times(scaled, second_) : scaled;
  }

  static GEMMSMITH_DEVICE u32 twice(u32 exponent) { return exponent * 0x00800080; }
  static GEMMSMITH_DEVICE u32 times(u32 a, u32 b) {
#if GEMMSMITH_ARCH < 90
    // Adding -0 changes nothing, not even the sign of a zero.
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(0x80008000));
#else
    asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
#endif
    return a;
  }

  u32 first_;
  u32 second_;
};

}  // namespace gemmsmith::device
