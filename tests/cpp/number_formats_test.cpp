// The 8-bit conversions, over every code, against a naive formula.

#include "core/number_formats.hpp"

#include <gtest/gtest.h>

#include <cmath>
#include <limits>

namespace gemmsmith {
namespace {

constexpr float infinity = std::numeric_limits<float>::infinity();

struct Float8 {
  int fraction_bits;
  int bias;
  int last_finite;
  float (*decode)(std::uint8_t);
  std::uint8_t (*encode)(float);

  float value_of(int code) const {
    const int exponent = code >> fraction_bits;
    const int steps = code % (1 << fraction_bits) + (exponent > 0 ? 1 << fraction_bits : 0);
    return std::ldexp(static_cast<float>(steps), std::max(exponent, 1) - bias - fraction_bits);
  }
};

constexpr Float8 formats[] = {{3, 7, 0x7E, from_float8_e4m3fn, to_float8_e4m3fn},
                              {2, 15, 0x7B, from_float8_e5m2, to_float8_e5m2}};

TEST(NumberFormats, EveryFloat8CodeHasItsValue) {
  for (const Float8& format : formats) {
    for (int code = 0; code <= format.last_finite; ++code) {
      EXPECT_EQ(format.decode(code), format.value_of(code)) << code;
      EXPECT_EQ(format.decode(code | 0x80), -format.value_of(code)) << code;
    }
    EXPECT_TRUE(std::signbit(format.decode(0x80)));
    EXPECT_TRUE(std::isnan(format.decode(0x7F)) && std::isnan(format.decode(0xFF)));
  }
  EXPECT_EQ(from_float8_e5m2(0xFC), -infinity);
}

TEST(NumberFormats, Float8RoundsToNearestEvenAndSaturates) {
  for (const Float8& format : formats) {
    const auto expect = [&](float value, int code) {
      EXPECT_EQ(format.encode(value), code) << value;
      EXPECT_EQ(format.encode(-value), code | 0x80) << value;
    };
    for (int code = 0; code <= format.last_finite; ++code) {
      const int next = std::min(code + 1, format.last_finite);
      const float middle = (format.value_of(code) + format.value_of(code + 1)) / 2;
      expect(format.value_of(code), code);
      expect(std::nextafter(middle, 0.0F), code);
      expect(middle, code % 2 == 0 ? code : next);
      expect(std::nextafter(middle, infinity), next);
    }
    expect(std::numeric_limits<float>::denorm_min(), 0);
    expect(std::numeric_limits<float>::max(), format.last_finite);
    expect(infinity, format.last_finite);
    expect(std::numeric_limits<float>::quiet_NaN(), 0x7F);
  }
}

TEST(NumberFormats, Float4RoundsToNearestEvenAndSaturates) {
  constexpr float values[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
  for (int code = 0; code < 8; ++code) {
    EXPECT_EQ(from_float4_e2m1(code), values[code]);
    EXPECT_EQ(from_float4_e2m1(code | 0xF8), -values[code]);
    EXPECT_EQ(to_float4_e2m1(-values[code]), code | 8);
    if (code == 7) break;
    const float middle = (values[code] + values[code + 1]) / 2;
    EXPECT_EQ(to_float4_e2m1(std::nextafter(middle, 0.0F)), code);
    EXPECT_EQ(to_float4_e2m1(middle), code + code % 2);
    EXPECT_EQ(to_float4_e2m1(std::nextafter(middle, infinity)), code + 1);
  }
  EXPECT_EQ(to_float4_e2m1(infinity), 7);
  EXPECT_EQ(to_float4_e2m1(std::numeric_limits<float>::quiet_NaN()), 0);
}

TEST(NumberFormats, MxScalesArePowersOfTwo) {
  for (int byte = 0; byte < 255; ++byte) {
    const float value = std::ldexp(1.0F, byte - 127);
    EXPECT_EQ(from_float8_e8m0fnu(byte), value);
    EXPECT_EQ(to_float8_e8m0fnu(value), byte);
    EXPECT_EQ(to_mx_scale(value), std::max(byte, 1));
    EXPECT_EQ(to_mx_scale(std::nextafter(value, infinity)), byte + 1);
  }
  EXPECT_TRUE(std::isnan(from_float8_e8m0fnu(255)));
  EXPECT_EQ(to_mx_scale(0), 0);
  EXPECT_EQ(to_mx_scale(infinity), 255);
  EXPECT_EQ(to_mx_scale(std::numeric_limits<float>::quiet_NaN()), 255);
}

TEST(NumberFormats, Int8RoundsToNearestEvenAndSaturates) {
  for (int quarters = -600; quarters <= 600; ++quarters) {
    const float value = static_cast<float>(quarters) / 4;
    EXPECT_EQ(to_int8(value), std::clamp(std::nearbyint(value), -128.0F, 127.0F)) << value;
  }
  EXPECT_EQ(to_int8(infinity), 127);
  EXPECT_EQ(to_int8(-infinity), -128);
  EXPECT_EQ(to_int8(std::numeric_limits<float>::quiet_NaN()), 0);
}

}  // namespace
}  // namespace gemmsmith
