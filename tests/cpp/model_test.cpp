// The pure logic of the model of Blackwell. Descriptors, addresses and places that are said to be CuTe's were computed
// with CuTe, in a program of their own.

#include <gtest/gtest.h>

#include <bit>
#include <cmath>
#include <set>
#include <string>
#include <utility>

#include "core/number_formats.hpp"
#include "cuda/model/matrix.hpp"
#include "cuda/model/places.hpp"

namespace gemmsmith::device::model {
namespace {

bool is_same_float(float a, float b) { return word_of(a) == word_of(b) || (std::isnan(a) && std::isnan(b)); }

testing::AssertionResult names(const char* fault, const char* words) {
  if (fault != nullptr && std::string(fault).find(words) != std::string::npos) return testing::AssertionSuccess();
  return testing::AssertionFailure() << (fault == nullptr ? "no fault" : fault);
}

TEST(ModelElements, EveryCodeHasItsValueAmongOtherBits) {
  for (u32 code = 0; code < 0x10000; ++code) {
    ASSERT_TRUE(is_same_float(ElementReader(Element::f16)(code << 16 | 0xFFFF, 16), from_float16(code))) << code;
    ASSERT_TRUE(is_same_float(ElementReader(Element::bf16)(code | 0xFFFF0000, 0), from_bfloat16(code))) << code;
  }
  for (u32 code = 0; code < 256; ++code) {
    const u32 word = code << 8 | 0xFFFF00FF;
    ASSERT_TRUE(is_same_float(ElementReader(Element::e4m3)(word, 8), from_float8_e4m3fn(code))) << code;
    ASSERT_TRUE(is_same_float(ElementReader(Element::e5m2)(word, 8), from_float8_e5m2(code))) << code;
    ASSERT_TRUE(is_same_float(ElementReader(Element::e2m1)(word, 12), from_float4_e2m1(code >> 4))) << code;
    ASSERT_EQ(ElementReader(Element::unsigned8)(word, 8), code);
    ASSERT_EQ(ElementReader(Element::signed8)(word, 8), static_cast<signed char>(code));
    ASSERT_TRUE(is_same_float(scale_of(true, word, 1), from_float8_e8m0fnu(code))) << code;
    ASSERT_TRUE(is_same_float(scale_of(false, word, 1), code < 128 ? from_float8_e4m3fn(code) : NAN)) << code;
  }
}

TEST(ModelElements, Tf32IsTruncated) {
  const ElementReader read(Element::tf32);
  EXPECT_EQ(word_of(read(0xBF803FFF)), 0xBF802000U);
  EXPECT_EQ(word_of(read(0x00003FFF)), 0x00002000U);
  EXPECT_EQ(read(0x7F800001), INFINITY);
  EXPECT_TRUE(std::isnan(read(0x7FC00000)));
}

TEST(ModelElements, ScalesOverflowOnlyWithTheResult) {
  EXPECT_EQ(add_scaled(1, 1024, 0x1p127, 0x1p-127), 1025);
  EXPECT_EQ(add_scaled(0, 0x1p-18F, 0x1p127, 0x1p10), 0x1p119F);
  EXPECT_EQ(add_scaled(0, 1, 0x1p-127, 0x1p-20), 0x1p-147F);
  EXPECT_EQ(add_scaled(3, 0, 0x1p127, 0x1p127), 3);
  EXPECT_TRUE(std::isnan(add_scaled(3, 0, NAN, 1)));
}

TEST(ModelInstruction, ReadsCutesDescriptors) {
  using enum Element;
  struct Case {
    Instruction instruction;
    u32 m, n;
    Element a, b;
  };
  const Case cases[] = {{{MmaKind::f16, 0x08410490}, 128, 256, bf16, bf16},
                        {{MmaKind::f16, 0x100C8010}, 256, 48, f16, f16},
                        {{MmaKind::tf32, 0x08022910}, 128, 8, tf32, tf32},
                        {{MmaKind::f8f6f4, 0x08060090}, 128, 24, e5m2, e4m3},
                        {{MmaKind::i8, 0x10100420}, 256, 64, unsigned8, signed8},
                        {{MmaKind::mxf8f6f4, 0x70B00410}, 256, 192, e4m3, e5m2},
                        {{MmaKind::mxf4, 0x48A00480}, 128, 128, e2m1, e2m1},
                        {{MmaKind::mxf4nvf4, 0x08400480}, 128, 256, e2m1, e2m1}};
  for (int i = 0; const auto& [instruction, m, n, a, b] : cases) {
    SCOPED_TRACE(i);
    EXPECT_STREQ(instruction.fault(m / 128), nullptr);
    EXPECT_EQ(std::pair(instruction.m(), instruction.n()), std::pair(m, n));
    EXPECT_EQ(std::pair(instruction.type(Side::a), instruction.type(Side::b)), std::pair(a, b));
    EXPECT_EQ(instruction.is_mn_major(Side::b), i == 0);
    EXPECT_EQ(instruction.is_mn_major(Side::a), i == 1);
    EXPECT_EQ(instruction.negates(), i == 2);
    ++i;
  }
  EXPECT_EQ(cases[5].instruction.scale_id(Side::a), 3U);
  EXPECT_EQ(cases[5].instruction.scale_id(Side::b), 1U);
  EXPECT_TRUE(cases[6].instruction.has_e8m0_scales());
  EXPECT_FALSE(cases[7].instruction.has_e8m0_scales());
}

TEST(ModelInstruction, NamesTheBrokenRule) {
  using enum MmaKind;
  const auto fault = [](MmaKind kind, u32 bits, u32 blocks = 1) { return Instruction{kind, bits}.fault(blocks); };
  for (const int bit : {6, 23, 29}) EXPECT_TRUE(names(fault(f16, 0x08410490 | 1U << bit), "reserved"));
  for (const int bit : {0, 1, 3, 6, 24, 25, 26, 31}) {
    EXPECT_TRUE(names(fault(mxf8f6f4, 0x70B00410 | 1U << bit, 2), "reserved"));
  }
  EXPECT_TRUE(names(fault(mxf4, 0x48A01480), "reserved"));
  EXPECT_TRUE(names(fault(f16, 0x08410494), "not modelled: sparsity"));
  EXPECT_TRUE(names(fault(f16, 0x04410490), "not modelled: 64 rows"));
  EXPECT_TRUE(names(fault(f16, 0x08410490, 2), "not modelled: 64 rows"));
  EXPECT_TRUE(names(fault(f16, 0x100C8010), "M does not"));
  EXPECT_TRUE(names(fault(tf32, 0x08410490), "type of A or B"));
  EXPECT_TRUE(names(fault(mxf4, 0x48A00680), "type of A or B"));
  EXPECT_TRUE(names(fault(i8, 0x08060090), "type of D"));
  EXPECT_TRUE(names(fault(i8, 0x10102420, 2), "negate"));
  EXPECT_TRUE(names(fault(mxf4, 0x08400480), "ue8m0"));
  EXPECT_TRUE(names(fault(mxf4, 0x28A00480), "scale factor id"));
  EXPECT_TRUE(names(fault(mxf4nvf4, 0x084004A0), "scale factor id"));
  EXPECT_TRUE(names(fault(mxf4nvf4, 0x08410480), "K-major"));
}

TEST(ModelInstruction, AllowsTheWidthsOfTheIsa) {
  for (u32 n = 0; n < 512; n += 8) {
    const auto allows = [n](MmaKind kind, u32 bits, u32 blocks) {
      return Instruction{kind, bits | n >> 3 << 17 | blocks << 27}.fault(blocks) == nullptr;
    };
    const bool fits = n >= 8 && n <= 256;
    EXPECT_EQ(allows(MmaKind::f16, 0x10010, 1), fits);
    EXPECT_EQ(allows(MmaKind::f16, 0x10010, 2), fits && n % 16 == 0);
    EXPECT_EQ(allows(MmaKind::f8f6f4, 0x10010, 1), fits && n % 16 == 0);
    EXPECT_EQ(allows(MmaKind::f8f6f4, 0x10010, 2), fits && n % 32 == 0);
    EXPECT_EQ(allows(MmaKind::i8, 0x20, 1), fits && (n <= 32 || n % 16 == 0));
    EXPECT_EQ(allows(MmaKind::i8, 0x20, 2), fits && n % 32 == 0);
  }
}

// CuTe's descriptor and addresses for the second 32 bytes of k in a tile of 256 rows by 128 bytes at address 1024.
TEST(ModelMatrix, HasCutesAddresses) {
  struct Case {
    u64 descriptor;
    bool is_mn_major;
    u32 element_bits, addresses[4];
  };
  const std::pair<u32, u32> places[] = {{5, 4}, {43, 20}, {150, 12}, {255, 28}};
  const Case cases[] = {{0x0000400801000240, false, 16, {9300, 14004, 11628, 17404}},
                        {0xC000401000010240, false, 16, {9396, 10612, 14044, 17388}},
                        {0x8000402000010042, false, 8, {1348, 3812, 10652, 17356}},
                        {0x4000404000010042, false, 32, {1780, 6532, 20300, 33740}},
                        {0x0000400801000240, true, 16, {9258, 13990, 11628, 17390}},
                        {0xC000410000100240, true, 16, {9290, 13910, 11740, 17358}},
                        {0x8000410000200240, true, 16, {9370, 13958, 11676, 17294}},
                        {0x4000410000400240, true, 16, {9514, 13686, 12108, 17182}},
                        {0x0000400800800240, true, 8, {9285, 13643, 12486, 17359}},
                        {0xC000408000100240, true, 8, {9365, 13723, 12422, 17295}},
                        {0x8000408000200240, true, 8, {9509, 13579, 12598, 17183}},
                        {0x4000408000400240, true, 8, {9797, 13931, 12886, 16959}}};
  for (const Case& given : cases) {
    SCOPED_TRACE(&given - cases);
    const Matrix matrix(given.descriptor, given.is_mn_major, given.element_bits);
    EXPECT_STREQ(matrix.fault(256, 32), nullptr);
    for (int i = 0; i < 4; ++i) EXPECT_EQ(matrix.address(places[i].first, places[i].second), given.addresses[i]);
    std::set<u32> bytes;
    for (u32 i = 0; i < 256 * 32; ++i) bytes.insert(matrix.address(i / 32, i % 32));
    EXPECT_EQ(bytes.size(), 256U * 32);
  }
}

TEST(ModelMatrix, NamesTheBrokenRule) {
  constexpr u64 swizzled = 0x4000404000010040;
  const auto fault = [](u64 descriptor) { return Matrix(descriptor).fault(128, 32); };
  EXPECT_STREQ(fault(swizzled + 6), nullptr);
  EXPECT_TRUE(names(fault(swizzled + 7), "boundary"));
  EXPECT_TRUE(names(fault(swizzled + 8), "boundary"));
  EXPECT_TRUE(names(fault(swizzled + (8ULL << 32)), "whole patterns"));
  EXPECT_TRUE(names(fault(swizzled ^ 1ULL << 46), "0b001"));
  for (const int bit : {14, 31, 53, 60}) EXPECT_TRUE(names(fault(swizzled | 1ULL << bit), "reserved"));
  for (const int bit : {49, 52}) EXPECT_TRUE(names(fault(swizzled | 1ULL << bit), "not modelled"));
  EXPECT_TRUE(names(fault(swizzled | 1ULL << 61), "invalid swizzle"));
  EXPECT_TRUE(names(Matrix(swizzled, true, 32).fault(32, 32), "tf32"));
  // An MN-major matrix may start inside a line only if it also ends there. One line needs no leading offset.
  EXPECT_STREQ(Matrix(swizzled + 4, true, 16).fault(32, 32), nullptr);
  EXPECT_TRUE(names(Matrix(swizzled + 4, true, 16).fault(40, 32), "boundary"));
  EXPECT_TRUE(names(Matrix(swizzled, true, 16).fault(128, 32), "whole patterns"));
}

TEST(ModelPlaces, CellsAreCutes) {
  const auto pair_of = [](Cell cell) { return std::pair(cell.lane, cell.column); };
  const Cell of_thread_22[] = {{5, 4}, {5, 5}, {13, 4}, {13, 5}, {5, 12}, {5, 13}, {13, 12}, {13, 13}};
  for (u32 word = 0; word < 8; ++word) EXPECT_EQ(pair_of(loaded_cell(22, word)), pair_of(of_thread_22[word]));
  EXPECT_EQ(pair_of(scale_cell(77, 2)), std::pair(77U, 2U));
  EXPECT_EQ(pair_of(scale_cell(255, 2)), std::pair(95U, 7U));
}

TEST(ModelPlaces, FragmentsAreCutes) {
  const auto pair_of = [](Register place) { return std::pair(place.thread, place.index); };
  const u32 a[4][2] = {{5, 2}, {13, 2}, {5, 6}, {13, 6}}, sums[4][2] = {{5, 4}, {5, 5}, {13, 4}, {13, 5}};
  for (u32 i = 0; i < 4; ++i) {
    EXPECT_EQ(pair_of(a_register(a[i][0], a[i][1])), std::pair(22U, i));
    EXPECT_EQ(std::pair(sum_row(22, i), sum_column(22, i)), std::pair(sums[i][0], sums[i][1]));
  }
  EXPECT_EQ(pair_of(b_register(5, 2)), std::pair(22U, 0U));
  EXPECT_EQ(pair_of(b_register(5, 6)), std::pair(22U, 1U));
  EXPECT_EQ(a_scale_thread(5), 20U);
  EXPECT_EQ(a_scale_thread(13), 21U);
  EXPECT_EQ(b_scale_thread(5), 20U);
}

TEST(ModelPlaces, AWarpLoadsEitherHalfOfItsQuarter) {
  for (u32 lane = 0; lane < 256; ++lane) EXPECT_EQ(may_load(6, lane), lane == 64 || lane == 80);
}

TEST(ModelPlaces, ColumnsAreAllocatedFromTheEnd) {
  for (u32 count = 0; count <= 1024; ++count) {
    EXPECT_EQ(is_allocation_size(count), std::has_single_bit(count) && count >= 32 && count <= 512);
  }
  EXPECT_EQ(free_columns(0, 512), 0U);
  EXPECT_EQ(free_columns(0xFF00, 64), 192U);
  EXPECT_EQ(free_columns(0x0101, 256), memory_columns);
  EXPECT_TRUE(is_allocated(0xFF00, 256, 256));
  EXPECT_FALSE(is_allocated(0xFF00, 248, 16));
  EXPECT_FALSE(is_allocated(0xFFFF, 504, 16));
  EXPECT_EQ(touched(0, 512, 8), ~0ULL);
  EXPECT_EQ(touched(12, 16, 8), 0b1110U);
  EXPECT_EQ(filled(12, 16, 8), 0b0100U);
}

TEST(ModelPlaces, EachClusterIsCancelledOnce) {
  for (u32 waiting = 2; waiting < 12; ++waiting) {
    std::set<u32> clusters;
    for (u32 request = 0; request < waiting; ++request) clusters.insert(cancelled_cluster(request, waiting));
    EXPECT_EQ(clusters.size(), waiting);
    EXPECT_EQ(*clusters.rbegin(), waiting - 1);
    EXPECT_GT(cancelled_cluster(0, waiting), cancelled_cluster(1, waiting));
  }
}

}  // namespace
}  // namespace gemmsmith::device::model
