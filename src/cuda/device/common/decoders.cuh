#pragma once

// Turns the codes of narrow weights into pairs of 16-bit numbers, exactly. A word of 4-bit codes is in fragment order,
// so its pair i has the nibbles i and i + 4, which lie 16 bits apart. Of 8-bit codes a word has one pair, at its start.

#include "cuda/device/common/code_bits.hpp"
#include "cuda/device/common/math.cuh"
#include "cuda/device/common/shared.cuh"

namespace gemmsmith::device {

/// Arithmetic on both halves of a word. Before sm_90, bfloat16 has only the multiply-add.
template <class Wide>
struct Pairs {
  static constexpr bool is_half = is_same<Wide, float16>;
  /// The least number whose last bit stands for 1, as bits and as a value.
  static constexpr u32 integer_bits = is_half ? 0x64006400 : 0x43004300;
  static constexpr float integer_base = is_half ? 1024 : 128;
  static constexpr u32 one = is_half ? 0x3C003C00 : 0x3F803F80, signs = 0x80008000;

  static GEMMSMITH_DEVICE u32 of(float low, float high) {
    return Wide::pack(__float_as_uint(low), __float_as_uint(high));
  }
  /// One half in both. The instructions below can read a word in this way at no cost.
  static GEMMSMITH_DEVICE u32 twice(u32 pair, int half) {
    if (half == 0) asm("{.reg .b16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {low, low};}" : "+r"(pair));
    if (half == 1) asm("{.reg .b16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {high, high};}" : "+r"(pair));
    return pair;
  }
  static GEMMSMITH_DEVICE u32 minus(u32 a, u32 b) {
    if constexpr (is_half) asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    if constexpr (!is_half && GEMMSMITH_ARCH >= 90) asm("sub.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    if constexpr (!is_half && GEMMSMITH_ARCH < 90) a = times_plus(b, signs | one, a);
    return a;
  }
  static GEMMSMITH_DEVICE u32 times(u32 a, u32 b) {
    if constexpr (is_half) asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    if constexpr (!is_half && GEMMSMITH_ARCH >= 90) asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    // Adding -0 changes nothing, not even the sign of a zero.
    if constexpr (!is_half && GEMMSMITH_ARCH < 90) a = times_plus(a, b, signs);
    return a;
  }
  static GEMMSMITH_DEVICE u32 times_plus(u32 a, u32 b, u32 c) {
    if constexpr (is_half) asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    if constexpr (!is_half) asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
  }

  /// A scale as the sum of two of these numbers. The first is cut off and not rounded, so that it cannot overflow.
  static GEMMSMITH_DEVICE float first_term(float scale) {
    return __uint_as_float(__float_as_uint(scale) & (is_half ? 0xFFFFE000 : 0xFFFF0000));
  }
  static GEMMSMITH_DEVICE float second_term(float scale) { return isinf(scale) ? scale : scale - first_term(scale); }
  static GEMMSMITH_DEVICE u32 times_terms(u32 a, u32 first, u32 second) {
    return times_plus(a, first, times(a, second));
  }
};

/// A decoder's pairs are `(value + bias) / gain`. Whoever applies zero points and scales takes these out with them.
struct PlainCodes {
  static constexpr float bias = 0, gain = 1;
  static GEMMSMITH_DEVICE u32 minus_bias(u32 pair) { return pair; }
  static GEMMSMITH_DEVICE u32 times_gain(u32 pair) { return pair; }
  template <u32 threads>
  static GEMMSMITH_DEVICE void prepare(u32 /*offset*/, u32 /*thread*/) {}
};

/// For fp8.
template <class Element, class Wide>
struct PairDecoder : PlainCodes {
  static GEMMSMITH_DEVICE u32 pair(u32 word, int /*index*/, u32 /*table*/) {
    if constexpr (is_same<Wide, float16>) return Element::widened(word);
    return __byte_perm(Element::low_word(word), Element::high_word(word), 0x7632);
  }
};

/// The low 7 bits count up from the base, and the sign bit adds 128 to what is taken away.
template <class Wide>
struct PairDecoder<int8, Wide> : PlainCodes {
  static GEMMSMITH_DEVICE u32 pair(u32 word, int /*index*/, u32 /*table*/) {
    const u32 spread = __byte_perm(word, 0, 0x4140);
    return Pairs<Wide>::minus(select_bits(0x007F007F, spread, Pairs<Wide>::integer_bits),
                              select_bits(0x00800080, spread, Pairs<Wide>::integer_bits));
  }
};

template <class Wide>
struct PairDecoder<int4_x2, Wide> : PlainCodes {
  static constexpr float bias = Pairs<Wide>::integer_base + 8;
  static GEMMSMITH_DEVICE u32 minus_bias(u32 pair) {
    return Pairs<Wide>::minus(pair, Pairs<Wide>::integer_bits + 0x00080008);
  }

  static GEMMSMITH_DEVICE u32 pair(u32 word, int index, u32 /*table*/) {
    return nibbles_above(Pairs<Wide>::integer_bits, word, index);
  }
};

template <class Wide>
struct PairDecoder<float4_e2m1fn_x2, Wide> : PlainCodes {
  static constexpr float gain = Pairs<Wide>::is_half ? 0x1p14F : 0x1p126F;
  static GEMMSMITH_DEVICE u32 times_gain(u32 pair) {
    return Pairs<Wide>::times(pair, Pairs<Wide>::is_half ? 0x74007400 : 0x7E807E80);
  }

  static GEMMSMITH_DEVICE u32 pair(u32 word, int index, u32 /*table*/) {
    return small_pair_of_e2m1<Pairs<Wide>::is_half>(word, index);
  }
};

/// Looks each pair up in a table in shared memory. Every bank has all 256, so that no two threads meet in one.
template <class Wide>
struct PairDecoder<nf4_x2, Wide> : PlainCodes {
  /// Whole warps of `threads` call this, and meet at the block's barrier 3.
  template <u32 threads>
  static GEMMSMITH_DEVICE void prepare(u32 offset, u32 thread) {
    const u32 own = nf4_x2::to_word(thread_in_warp() % 16);
#pragma unroll 4
    for (u32 i = thread; i < 256 * 8; i += threads) {
      const u32 pair = Wide::pack(__shfl_sync(~0U, own, i / 8 % 16), __shfl_sync(~0U, own, i / 128));
      shared_at<uint4>(offset + 16 * i) = {pair, pair, pair, pair};
    }
    any_at_barrier<threads>(3, false);
  }

  /// One dot product of two bytes gives the address.
  static GEMMSMITH_DEVICE u32 pair(u32 word, int index, u32 table) {
    const u32 codes = select_bytes(word, 0, 0x3120) & 0x0F0F0F0FU << index % 2 * 4,
              strides = 0x08000080U >> index % 2 * 4;
    const u32 own = table + 4 * thread_in_warp();
    return shared_object<u32>(index < 2 ? __dp2a_lo(strides, codes, own) : __dp2a_hi(strides, codes, own));
  }
};

}  // namespace gemmsmith::device
