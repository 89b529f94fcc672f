#pragma once

// The bit tricks by which decoders move 4-bit codes into the halves of a word. The host can run them too.

#include "cuda/device/common/basics.hpp"

namespace gemmsmith::device {

// `select_bits` has the bits of `ones` where `mask` is set, and elsewhere those of `zeros`. Byte i of `select_bytes` is
// that byte of `first` and `second` which nibble i of `selector` names, from 0 to 7.
#ifdef __CUDACC__
GEMMSMITH_DEVICE u32 select_bits(u32 mask, u32 ones, u32 zeros) {
  asm("lop3.b32 %0, %1, %0, %2, 0xCA;" : "+r"(ones) : "r"(mask), "r"(zeros));
  return ones;
}
GEMMSMITH_DEVICE u32 select_bytes(u32 first, u32 second, u32 selector) { return __byte_perm(first, second, selector); }
#else
constexpr u32 select_bits(u32 mask, u32 ones, u32 zeros) { return (ones & mask) | (zeros & ~mask); }
constexpr u32 select_bytes(u32 first, u32 second, u32 selector) {
  u32 word = 0;
  for (int i = 0; i < 4; ++i) word |= ((u64{second} << 32 | first) >> (selector >> 4 * i & 7) * 8 & 0xFF) << 8 * i;
  return word;
}
#endif

/// The nibbles `index` and `index + 4` of `word`, in place of the lowest bits of both halves of `base`.
GEMMSMITH_SHARED u32 nibbles_above(u32 base, u32 word, int index) {
  return select_bits(0x000F000F, word >> 4 * index, base);
}

/// The same nibbles as e2m1, in two float16 that are 2^14 times too small, or two bfloat16 that are 2^126 times. The
/// sign goes to the sign's place and the rest to the lowest exponents, where the code for 0.5 is subnormal too.
template <bool is_half>
GEMMSMITH_SHARED u32 small_pair_of_e2m1(u32 word, int index) {
  if constexpr (is_half) {
    const u32 magnitudes = index < 3 ? word << (9 - 4 * index) : word >> 3;
    return select_bits(0x80008000, word << (12 - 4 * index), magnitudes & 0x0E000E00);
  } else {
    // One multiplication makes both shifts.
    const int place = index % 2 * 4;
    return (word >> index / 2 * 8 & 0x000F000FU << place) * (0x1040 >> place) & 0x81C081C0;
  }
}

/// A word whose nibbles 0 and 4 are the two in the byte `index` of `word`.
GEMMSMITH_SHARED u32 spread_byte(u32 word, int index) { return select_bytes(word, word >> 4, 0x0400 + 0x0101 * index); }

/// Where a pair of codes lies in a packet of 16 bytes: at the nibbles `index` and `index + 4` of a word.
struct PairPlace {
  int word, index;
};

/// In fragment order the pair p has the elements 2p and 2p + 1. In plain order, the pair 4w + i has 8w + i and 8w + i +
/// 4. So either way each four pairs have eight neighbouring elements.
GEMMSMITH_SHARED PairPlace place_of_pair(int pair, bool fragment_order) {
  return fragment_order ? PairPlace{pair % 4, pair / 4} : PairPlace{pair / 4, pair % 4};
}

}  // namespace gemmsmith::device
