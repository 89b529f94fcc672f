#pragma once

// Turns the codes of one group of narrow weights into their real values, in pairs of 16-bit numbers.

#include "cuda/device/common/decoders.cuh"

namespace gemmsmith::device {

/// In place of a type of scales, where the decoder applies none.
struct Unscaled {
  static GEMMSMITH_DEVICE u32 to_word(u32 /*stored*/) { return 0; }
};

/// Likewise for MX scales that are known to be at most 2, as those of real weights are.
struct SmallMicroscale {
  static constexpr u32 greatest = 128;
};

/// Gives `(element - zero point) * scale`, rounded to `Wide`. `word` and `index` are as for `PairDecoder`. Whole warps
/// decode.
template <class Element, class Wide, class Scale, bool has_zero_point>
class WeightDecoder {
 public:
  /// `scale` is as stored.
  GEMMSMITH_DEVICE WeightDecoder(u32 scale, int zero_point) : scale_(Scale::to_word(scale)), zero_point_(zero_point) {}

  GEMMSMITH_DEVICE u32 pair(u32 word, int index) const {
    if constexpr (is_same<Element, nf4_x2>) {
      // These kernels have no shared memory to spare, so each half of a warp holds the table. A shuffle ignores the
      // nibbles above the one that it needs.
      const u32 own = Element::to_word(thread_in_warp() % 16);
      return scaled(__shfl_sync(~0U, own, word >> 4 * index, 16), __shfl_sync(~0U, own, word >> 4 * index + 16, 16));
    } else if constexpr (is_same<Scale, Unscaled>) {
      return unscaled(word, index);
    } else if constexpr (!is_packed<Element> && !Element::is_integer) {
      return scaled(Element::low_word(word), Element::high_word(word));
    } else if constexpr (is_same<Scale, Wide> || is_same<Scale, float8_e4m3fn>) {
      return Pair::times(unscaled(word, index), Wide::pack(scale_, scale_));
    } else if constexpr (!Pair::is_half) {
      const float first = Pair::first_term(__uint_as_float(scale_)),
                  second = Pair::second_term(__uint_as_float(scale_));
      return Pair::times_terms(unscaled(word, index), Pair::of(first, first), Pair::of(second, second));
    } else {
      const u32 values = unscaled(word, index);
      return scaled(Wide::low_word(values), Wide::high_word(values));
    }
  }

 private:
  using Pair = Pairs<Wide>;
  using Codes = PairDecoder<Element, Wide>;

  /// Either wide type holds these exactly.
  GEMMSMITH_DEVICE u32 unscaled(u32 word, int index) const {
    const u32 values = Codes::times_gain(Codes::pair(word, index, 0));
    if constexpr (has_zero_point)
      return Pair::minus(values, Pair::of(Codes::bias + zero_point_, Codes::bias + zero_point_));
    return Codes::minus_bias(values);
  }

  /// From the words of two floats.
  GEMMSMITH_DEVICE u32 scaled(u32 low, u32 high) const {
    const float scale = is_same<Scale, Unscaled> ? 1 : __uint_as_float(scale_);
    return Pair::of(__uint_as_float(low) * scale, __uint_as_float(high) * scale);
  }

  u32 scale_;
  int zero_point_;
};

/// MXFP4's scale joins the gain of its codes, 2^126. That and a large scale take two factors.
template <class Scale>
  requires(is_same<Scale, float8_e8m0fnu> || is_same<Scale, SmallMicroscale>)
class WeightDecoder<float4_e2m1fn_x2, bfloat16, Scale, false> {
 public:
  GEMMSMITH_DEVICE WeightDecoder(u32 scale, int /*zero_point*/)
      : first_(twice(126) + twice(is_small ? scale : min(scale, SmallMicroscale::greatest))),
        second_(scale == 255 ? ~0U : twice(max(scale, SmallMicroscale::greatest) - 1)) {}

  GEMMSMITH_DEVICE u32 pair(u32 word, int index) const {
    const u32 values = Pairs<bfloat16>::times(PairDecoder<float4_e2m1fn_x2, bfloat16>::pair(word, index, 0), first_);
    return is_small ? values : Pairs<bfloat16>::times(values, second_);
  }

 private:
  static constexpr bool is_small = is_same<Scale, SmallMicroscale>;

  static GEMMSMITH_DEVICE u32 twice(u32 exponent) { return exponent * 0x00800080; }

  u32 first_;
  u32 second_;
};

}  // namespace gemmsmith::device
