#pragma once

// Decoders of the elements that lie in 32-bit words, for 16 words at a time.

#include <bit>
#include <cstdint>

#include "core/number_formats.hpp"
#include "cpu/lanes.hpp"

namespace gemmsmith::cpu {

// A decoder's `Stored` is the least that can be addressed. A call decodes the `index`-th element of each word, from the
// low end.

/// For float32 and bfloat16, which are the high bits of a float.
template <class Element>
struct HighBitsDecoder {
  using Stored = Element;
  static constexpr int per_word = 4 / sizeof(Stored);

  void operator()(const Words& words, int index, Reals& reals) const {
    reals = reinterpret_cast<Reals>(per_word == 1 ? words : index == 0 ? words << 16 : words & 0xFFFF0000);
  }
};

struct Float16Decoder {
  using Stored = std::uint16_t;
  static constexpr int per_word = 2;

  void operator()(const Words& words, int index, Reals& reals) const { widen_float16(words >> (16 * index), reals); }
};

/// Sets a byte into the fraction of a float, at the bit that counts 1, and takes that float away. It needs few shifts.
struct Int8Decoder {
  using Stored = std::uint8_t;
  static constexpr int per_word = 4;

  void operator()(const Words& words, int index, Reals& reals) const {
    const float zero = (index % 2 == 0 ? 0x1p23F : 0x1p15F) + 128;
    const Words byte = words >> (index / 2 * 16) & 0xFFU << (index % 2 * 8);
    reals = reinterpret_cast<Reals>(byte ^ std::bit_cast<std::uint32_t>(zero)) - zero;
  }
};

/// For a float of one byte, two at a time. As bfloat16 its magnitudes grow in equal steps, except the 8 least and the 8
/// greatest, which are looked up.
template <float (*convert)(std::uint8_t)>
class ByteFloatDecoder {
 public:
  using Stored = std::uint8_t;
  static constexpr int per_word = 4;

  ByteFloatDecoder() {
    for (int i = 0; i < 2 * word_lanes; ++i) ends_[i] = bits_of(i % 16 < 8 ? i % 16 : i % 16 + greatest - 15);
  }

  void operator()(const Words& words, int index, Reals& reals) const {
    const Words low = index < 2 ? words : words >> 16, high = index < 2 ? words << 8 : words >> 8;
    const auto codes = reinterpret_cast<Halves>((low & 0xFFFF) | (high & 0xFFFF0000));
    Halves ends;
    look_up(ends_, codes, ends);
    const Halves between = (codes & greatest) * step + origin;
    const Halves at_an_end = (((codes + 8) & greatest) - 16) >> 15;
    const Halves sign = (codes & sign_bit) << 8;
    const auto pairs = reinterpret_cast<Words>((ends & at_an_end) | (between & ~at_an_end) | sign);
    reals = reinterpret_cast<Reals>(index % 2 == 0 ? pairs << 16 : pairs & 0xFFFF0000);
  }

 private:
  using Halves [[gnu::vector_size(sizeof(Words))]] = std::int16_t;

  static constexpr std::int16_t bits_of(int code) { return to_bfloat16(convert(code)); }
  static constexpr std::int16_t sign_bit = convert(0x88) < 0 ? 0x80 : 0;
  static constexpr std::int16_t greatest = 0xFF - sign_bit;
  static constexpr std::int16_t step = bits_of(9) - bits_of(8);
  static constexpr std::int16_t origin = bits_of(8) - 8 * step;

  Halves ends_{};
};

/// For a type with two numbers in a byte, whose 16 values fit one vector.
class NibbleDecoder {
 public:
  using Stored = std::uint8_t;
  static constexpr int per_word = 8;

  explicit NibbleDecoder(const PairCodec& codec) {
    for (int code = 0; code < word_lanes; ++code) values_[code] = codec.numbers[code][0];
  }

  void operator()(const Words& words, int index, Reals& reals) const { look_up(values_, words >> (4 * index), reals); }

 private:
  Reals values_{};
};

/// Calls `use` with the decoder of `dtype`, and returns what it does. False if there is none.
template <class Use>
bool with_decoder(DType dtype, const Use& use) {
  if (const PairCodec* codec = codec_of(dtype)) return use(NibbleDecoder(*codec));
  switch (dtype) {
    case DType::float32: return use(HighBitsDecoder<std::uint32_t>());
    case DType::bfloat16: return use(HighBitsDecoder<std::uint16_t>());
    case DType::float16: return use(Float16Decoder());
    case DType::float8_e4m3fn: return use(ByteFloatDecoder<from_float8_e4m3fn>());
    case DType::float8_e5m2: return use(ByteFloatDecoder<from_float8_e5m2>());
    case DType::float8_e8m0fnu: return use(ByteFloatDecoder<from_float8_e8m0fnu>());
    case DType::int8: return use(Int8Decoder());
    default: return false;
  }
}

}  // namespace gemmsmith::cpu
