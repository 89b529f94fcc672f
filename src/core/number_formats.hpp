#pragma once

// Conversions between fp32 and the narrow formats. They round to nearest, ties to even, and have no branches, so
// that loops over them vectorise.

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>

#include "cuda/device/common/nibbles.hpp"
#include "gemmsmith/tensor.hpp"

namespace gemmsmith {

constexpr float from_bfloat16(std::uint16_t bits) { return std::bit_cast<float>(std::uint32_t{bits} << 16); }

constexpr std::uint16_t to_bfloat16(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  const bool is_nan = static_cast<std::int32_t>(bits & 0x7FFFFFFF) > 0x7F800000;
  return (is_nan ? bits | 0x00400000 : bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

constexpr float from_float16(std::uint16_t bits) {
  const std::int32_t magnitude = bits & 0x7FFF;
  const std::int32_t normal = (magnitude << 13) + ((magnitude >= 0x7C00 ? 224 : 112) << 23);
  const auto subnormal = std::bit_cast<std::int32_t>(static_cast<float>(magnitude) * 0x1p-24F);
  const std::int32_t is_subnormal = -static_cast<std::int32_t>(magnitude < 0x400);
  return std::bit_cast<float>((bits & 0x8000U) << 16 | (subnormal & is_subnormal) | (normal & ~is_subnormal));
}

constexpr std::uint16_t to_float16(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  const std::uint32_t magnitude = bits & 0x7FFFFFFF;
  // Adding 0.5 leaves the subnormal's code, rounded by the hardware, in the low bits.
  const std::uint32_t subnormal = std::bit_cast<std::uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) - 0x3F000000;
  const std::uint32_t normal = (magnitude - (112U << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13;
  const std::uint32_t is_subnormal = -static_cast<std::uint32_t>(magnitude < 0x38800000);
  const std::uint32_t finite = (subnormal & is_subnormal) | (normal & ~is_subnormal);
  const std::uint32_t special = magnitude > 0x7F800000 ? 0x7E00 : 0x7C00;
  return (bits >> 16 & 0x8000) | (magnitude >= 0x47800000 ? special : finite);
}

constexpr float from_float8_e4m3fn(std::uint8_t bits) {
  const std::int32_t magnitude = bits & 0x7F;
  const std::int32_t normal = magnitude == 0x7F ? 0x7FC00000 : (magnitude << 20) + (120 << 23);
  const auto subnormal = std::bit_cast<std::int32_t>(static_cast<float>(magnitude) * 0x1p-9F);
  const std::int32_t is_subnormal = -static_cast<std::int32_t>(magnitude < 8);
  return std::bit_cast<float>((bits & 0x80U) << 24 | (subnormal & is_subnormal) | (normal & ~is_subnormal));
}

constexpr float from_float8_e5m2(std::uint8_t bits) { return from_float16(bits << 8); }

/// It saturates, at infinity too.
template <int fraction_bits, int bias, std::int32_t largest>
constexpr std::uint8_t to_float8(float value) {
  constexpr int dropped = 23 - fraction_bits;
  // Adding this leaves a subnormal's code, rounded by the hardware, in the low bits.
  constexpr std::int32_t lift = (128 - bias + dropped) << 23;
  const auto bits = std::bit_cast<std::uint32_t>(value);
  const auto unbounded = static_cast<std::int32_t>(bits & 0x7FFFFFFF);
  const std::int32_t magnitude = std::min(unbounded, std::bit_cast<std::int32_t>(static_cast<float>(largest)));
  const std::int32_t subnormal =
      std::bit_cast<std::int32_t>(std::bit_cast<float>(magnitude) + std::bit_cast<float>(lift)) - lift;
  const std::int32_t normal =
      (magnitude - ((127 - bias) << 23) + (1 << (dropped - 1)) - 1 + (magnitude >> dropped & 1)) >> dropped;
  const std::int32_t is_subnormal = -static_cast<std::int32_t>(magnitude < (128 - bias) << 23);
  const std::int32_t finite = (subnormal & is_subnormal) | (normal & ~is_subnormal);
  return (bits >> 24 & 0x80) | (unbounded > 0x7F800000 ? 0x7F : finite);
}

constexpr std::uint8_t to_float8_e4m3fn(float value) { return to_float8<3, 7, 448>(value); }
constexpr std::uint8_t to_float8_e5m2(float value) { return to_float8<2, 15, 57344>(value); }

constexpr float from_float8_e8m0fnu(std::uint8_t bits) {
  // The least is a subnormal, and the greatest is NaN.
  return std::bit_cast<float>(std::uint32_t{bits} << 23 | (bits == 0 || bits == 255 ? 0x00400000 : 0));
}

/// It rounds the magnitude down, and gives NaN for infinity.
constexpr std::uint8_t to_float8_e8m0fnu(float value) { return std::bit_cast<std::uint32_t>(value) >> 23; }

/// The scale of an MX block whose greatest magnitude is `ratio` times that of its type: the next normal power of two,
/// but the byte 0 for 0, and NaN for infinity and NaN.
constexpr std::uint8_t to_mx_scale(float ratio) {
  return std::min(((std::bit_cast<std::uint32_t>(ratio) & 0x7FFFFFFF) + 0x7FFFFF) >> 23, 255U);
}

/// It reads the low four bits.
constexpr float from_float4_e2m1(std::uint8_t bits) {
  const std::int32_t magnitude = bits & 7;
  const std::int32_t wide = magnitude < 2 ? -magnitude & 126 << 23 : (magnitude << 22) + (126 << 23);
  return std::bit_cast<float>((bits & 8U) << 28 | wide);
}

/// It saturates, with a zero for NaN.
constexpr std::uint8_t to_float4_e2m1(float value) {
  const std::uint8_t wide = to_float8<1, 1, 6>(value);
  return (wide >> 4 & 8) | (value == value ? wide & 7 : 0);
}

/// It reads the low four bits.
constexpr float from_int4(std::uint8_t bits) { return static_cast<float>((bits & 15) - 8); }

/// It saturates, with 0 for NaN.
constexpr std::uint8_t to_int4(float value) {
  const float bounded = value == value ? std::min(std::max(value, -8.0F), 7.0F) : 0;
  return std::bit_cast<std::uint32_t>(bounded + (0x1.8p23F + 8)) & 15;
}

/// It reads the low four bits.
constexpr float from_nf4(std::uint8_t bits) { return device::normal_float4(bits & 15); }
constexpr std::uint8_t to_nf4(float value) { return device::to_normal_float4(value); }

/// The conversions of a type with two numbers in a byte, the first in its low half.
struct PairCodec {
  constexpr PairCodec(float (*from)(std::uint8_t), std::uint8_t (*to)(float)) : to_code(to) {
    for (int byte = 0; byte < 256; ++byte) numbers[byte] = {from(byte & 15), from(byte >> 4)};
  }
  std::uint8_t byte_of(float first, float second) const { return to_code(first) | to_code(second) << 4; }

  std::array<std::array<float, 2>, 256> numbers{};
  std::uint8_t (*to_code)(float);
};

/// Null for any other type.
inline const PairCodec* codec_of(DType dtype) {
  static constexpr PairCodec float4(from_float4_e2m1, to_float4_e2m1), int4(from_int4, to_int4), nf4(from_nf4, to_nf4);
  switch (dtype) {
    case DType::float4_e2m1fn_x2: return &float4;
    case DType::int4_x2: return &int4;
    case DType::nf4_x2: return &nf4;
    default: return nullptr;
  }
}

/// It saturates, with 0 for NaN.
constexpr std::int8_t to_int8(float value) {
  const float bounded = value == value ? std::min(std::max(value, -128.0F), 127.0F) : 0;
  return static_cast<std::int8_t>(std::bit_cast<std::int32_t>(bounded + 0x1.8p23F));
}

/// Rounds toward zero and saturates, with 0 for NaN, as the GPU does.
constexpr std::int32_t to_int32(float value) {
  if (value >= 0x1p31F) return INT32_MAX;
  if (value <= -0x1p31F) return INT32_MIN;
  return value == value ? static_cast<std::int32_t>(value) : 0;
}

}  // namespace gemmsmith
