// The bit tricks of the GPU's 4-bit decoders, run on the host.

#include "cuda/device/common/code_bits.hpp"

#include <gtest/gtest.h>

#include <bit>
#include <random>

#include "core/number_formats.hpp"

namespace gemmsmith::device {
namespace {

u8 nibble_of(u32 word, int place) { return word >> 4 * place & 15; }

/// Calls `visit(word, index, half, code)` for each code in each place, among random neighbours.
template <class Visit>
void for_each_code(const Visit& visit) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 64 * 8 * 16; ++trial) {
    const int place = trial % 8;
    const u32 code = trial / 8 % 16;
    visit((random() & ~(15U << 4 * place)) | code << 4 * place, place % 4, place / 4, code);
  }
}

TEST(CodeBits, Int4LiesAboveItsBase) {
  for_each_code([](u32 word, int index, int half, u8 code) {
    ASSERT_EQ(from_float16(nibbles_above(0x64006400, word, index) >> 16 * half) - 1032, from_int4(code));
    ASSERT_EQ(from_bfloat16(nibbles_above(0x43004300, word, index) >> 16 * half) - 136, from_int4(code));
  });
}

TEST(CodeBits, E2m1IsOnlyAPowerOfTwoTooSmall) {
  for_each_code([](u32 word, int index, int half, u8 code) {
    const auto expected = std::bit_cast<u32>(from_float4_e2m1(code));
    ASSERT_EQ(std::bit_cast<u32>(from_float16(small_pair_of_e2m1<true>(word, index) >> 16 * half) * 0x1p14F), expected);
    ASSERT_EQ(std::bit_cast<u32>(from_bfloat16(small_pair_of_e2m1<false>(word, index) >> 16 * half) * 0x1p126F),
              expected);
  });
}

TEST(CodeBits, ASpreadByteIsThePairOfItsNeighbours) {
  for_each_code([](u32 word, int index, int half, u8 /*code*/) {
    ASSERT_EQ(nibble_of(spread_byte(word, index), 4 * half), nibble_of(word, 2 * index + half));
  });
}

TEST(CodeBits, PairsHaveTheElementsThatTheirOrderPromises) {
  for (int pair = 0; pair < fragment_run / 2; ++pair) {
    for (int half = 0; half < 2; ++half) {
      const auto nibble = [&](PairPlace place) { return 8 * place.word + place.index + 4 * half; };
      EXPECT_EQ(nibble(place_of_pair(pair, true)), fragment_nibble(2 * pair + half));
      EXPECT_EQ(nibble(place_of_pair(pair, false)), pair / 4 * 8 + pair % 4 + 4 * half);
    }
  }
}

}  // namespace
}  // namespace gemmsmith::device
