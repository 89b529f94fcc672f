#pragma once

// The numbers that Blackwell's tensor cores multiply, and their scales.

#include "cuda/device/blackwell/operations.hpp"

namespace gemmsmith::device::model {

enum class Element : u8 { f16, bf16, tf32, e4m3, e5m2, e2m1, unsigned8, signed8 };

/// Every dense instruction takes this many words of k from each row of A and column of B.
constexpr u32 depth_words = 8;

/// How many scales a row has in one instruction.
GEMMSMITH_SHARED u32 scales_per_row(MmaKind kind) {
  return kind == MmaKind::mxf4nvf4 ? 4 : kind == MmaKind::mxf4 ? 2 : 1;
}

GEMMSMITH_SHARED u32 bits_of(Element type) {
  return type == Element::tf32 ? 32 : type <= Element::bf16 ? 16 : type == Element::e2m1 ? 4 : 8;
}

GEMMSMITH_SHARED float float_of(u32 bits) { return __builtin_bit_cast(float, bits); }
GEMMSMITH_SHARED u32 word_of(float value) { return __builtin_bit_cast(u32, value); }

constexpr u32 infinity_word = 0x7F800000, nan_word = 0x7FFFFFFF, sign_bit = 0x80000000;

/// Decodes any type by the same few instructions, so that one loop serves all.
class ElementReader {
 public:
  GEMMSMITH_SHARED explicit ElementReader(Element type) : type_(type), bits_(bits_of(type)) {
    const bool has_five = type == Element::f16 || type == Element::e5m2;
    const u32 exponent_bits = has_five ? 5 : type == Element::e4m3 ? 4 : type == Element::e2m1 ? 2 : 8;
    const u32 top_binade = sign_bit - (sign_bit >> exponent_bits);
    const u32 bias = (1U << (exponent_bits - 1)) - 1;
    shift_ = 8 - exponent_bits;
    gain_ = float_of((254 - bias) << 23);
    // An e4m3 has no infinity and one NaN, and an e2m1 has neither.
    infinity_ = type == Element::e4m3 ? 0x7EFFFFFF : type == Element::e2m1 ? nan_word : top_binade;
    magnitude_mask_ = type == Element::tf32 ? 0x7FFFE000 : nan_word;
  }

  GEMMSMITH_SHARED u32 bits() const { return bits_; }

  /// The element whose lowest bit is bit `position` of `word`.
  GEMMSMITH_SHARED float operator()(u32 word, u32 position = 0) const {
    const u32 code = word >> position << (32 - bits_);
    if (type_ == Element::unsigned8) return static_cast<float>(code >> 24);
    if (type_ == Element::signed8) return static_cast<float>(static_cast<int>(code) >> 24);
    const u32 magnitude = code & magnitude_mask_;
    const u32 special = magnitude == infinity_ ? infinity_word : nan_word;
    return float_of((magnitude < infinity_ ? word_of(float_of(magnitude >> shift_) * gain_) : special) |
                    (code & sign_bit));
  }

 private:
  Element type_;
  u32 bits_, shift_ = 0, infinity_ = 0, magnitude_mask_ = 0;
  float gain_ = 1;
};

/// Byte `byte` of `word` as a ue8m0 or a ue4m3. The ISA wants the top bit of a ue4m3 to be 0, so with it set it is NaN.
GEMMSMITH_SHARED float scale_of(bool is_e8m0, u32 word, u32 byte) {
  const u32 code = word >> 8 * byte & 255;
  if (code >= (is_e8m0 ? 255 : 127)) return float_of(nan_word);
  if (is_e8m0) return float_of(code == 0 ? 1U << 22 : code << 23);
  return ElementReader(Element::e4m3)(code);
}

/// Adds the dot product of one block of k. In double, its product with the scales is exact.
GEMMSMITH_SHARED float add_scaled(float sum, float dot, double a_scale, double b_scale) {
  return static_cast<float>(sum + dot * a_scale * b_scale);
}

}  // namespace gemmsmith::device::model
