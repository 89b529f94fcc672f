#pragma once

// Decodes weights of any type and major into vectors of 16 columns, and hands those to a sink.

#include <algorithm>
#include <bit>
#include <type_traits>

#include "core/arithmetic.hpp"
#include "cpu/stored_weights.hpp"
#include "cpu/word_decoders.hpp"

namespace gemmsmith::cpu {

/// What a reader does to the values that it decodes.
enum class Correction : std::uint8_t {
  none,
  /// Multiplies them by scales, which is exact in the sink's type.
  scales,
  /// Subtracts zero points, multiplies by scales, and rounds to the sink's type.
  groups
};

/// Goes down 16 columns of a table.
class TableCursor {
 public:
  TableCursor(const ScaleTable& table, std::int64_t column)
      : row_(table.slabs.at(0, column)), depth_(table.depth), left_(table.depth - table.skipped) {}

  /// The row of the next step.
  [[gnu::always_inline]] const Words* next() {
    if (left_ == 0) {
      row_ += Slabs::row_vectors;
      left_ = depth_;
    }
    left_ -= step_depth;
    return row_;
  }

 private:
  const Words* row_;
  std::int64_t depth_, left_;
};

/// A `Sink` is made from its `Target`, a column and a k, for one run of steps down those 16 columns. For each step it
/// gets `take(index, first, second)` with the weights of k `index` and the next, and then `advance()`.
/// A sink that `fears_tiny_scales` feeds bfloat16 instructions. What lies past the block's edges is decoded
/// from zero bits.
template <class Sink, class Decoder, Correction correction>
class WeightReader {
 public:
  WeightReader(const Decoder& decoder, const StoredWeights& weights, const Sink::Target& target)
      : decoder_(decoder),
        data_(static_cast<const std::byte*>(weights.lines.data)),
        stride_(weights.lines.stride * size),
        depth_(weights.depth),
        columns_(weights.lines.columns),
        scales_(weights.scales.value_or(ScaleTable())),
        zero_points_(weights.zero_points.value_or(scales_)),
        target_(target) {}

  /// Transposes each square of 16 lines' words, so that a lane has a column.
  template <bool fragment_order>
  [[gnu::always_inline]] void read_along_k() {
    constexpr std::int64_t line_bytes = sizeof(Words), step_words = step_depth / per_word;
    const std::int64_t bytes = depth_ / per_stored * size;
    for (std::int64_t column = 0; column < columns_; column += word_lanes) {
      const std::byte* lines = data_ + column * stride_;
      TableCursor scales(scales_, scaled ? column : 0), zero_points(zero_points_, scaled ? column : 0);
      // Meanwhile the next 16 lines are asked for one after another, since memory is fastest in its own order.
      const std::byte* next_line = lines + word_lanes * stride_;
      std::int64_t next_byte = 0;
      Sink sink(target_, column, 0);
      for (std::int64_t byte = 0; byte < bytes; byte += line_bytes) {
        const int length = std::min(line_bytes, bytes - byte);
        Words square[word_lanes];
        load_transposed(lines + byte, stride_, live_lanes(column), length, square);
#pragma GCC unroll 1
        for (int word = 0; 4 * word < length; word += step_words) {
          for (int i = 0; i < step_words; ++i) {
            __builtin_prefetch(next_line + next_byte, 0, to_second_level);
            next_byte += line_bytes;
            if (next_byte < bytes) continue;
            next_line += stride_;
            next_byte = 0;
          }
          const Words* scale = scaled ? scales.next() : nullptr;
          const Words* zero_point = in_groups ? zero_points.next() : nullptr;
          if constexpr (fragment_order) {
            // Step i of a run has the nibbles i and i + 4 of each of its words.
            const Words* run = square + word / 4 * 4;
            const int shift = word % 4 * 4;
            const Words pairs[] = {run[0] >> shift, run[1] >> shift, run[2] >> shift, run[3] >> shift};
            decode_step<2, 4>(pairs, scale, zero_point, sink);
          } else {
            decode_step<per_word>(square + word, scale, zero_point, sink);
          }
        }
      }
    }
  }

  /// Columns lie side by side already, so each stored element only has to become a word.
  [[gnu::always_inline]] void read_along_n() {
    constexpr int step_lines = step_depth / per_stored;
    const std::int64_t ahead = round_up(ceil_div(8192, columns_ * size), step_lines) * stride_;
    for (std::int64_t k = 0; k < depth_; k += step_depth) {
      const std::int64_t lines = (depth_ - k) / per_stored, scale_row = (k + scales_.skipped) / scales_.depth;
      const std::int64_t zero_row = (k + zero_points_.skipped) / zero_points_.depth;
      for (std::int64_t column = 0; column < columns_; column += word_lanes) {
        const std::byte* from = data_ + k / per_stored * stride_ + column * size;
        Words words[step_lines];
#pragma GCC unroll 8
        for (int line = 0; line < step_lines; ++line, from += stride_) {
          __builtin_prefetch(from + ahead, 0, to_second_level);
          words[line] = Words{};
          if (line < lines) load_widened(from, size, live_lanes(column), words[line]);
        }
        Sink sink(target_, column, k);
        decode_step<per_stored>(words, scaled ? scales_.slabs.at(scale_row, column) : nullptr,
                                in_groups ? zero_points_.slabs.at(zero_row, column) : nullptr, sink);
      }
    }
  }

  /// Whether a value other than 0 met a scale below `least_scaled_bfloat16`, or a scale of a group is not finite.
  [[gnu::always_inline]] bool met_tiny_scale() const {
    std::uint32_t any = 0;
    for (int lane = 0; lane < word_lanes; ++lane) any |= with_tiny_scales_[lane];
    return any != 0;
  }

 private:
  /// Which cache a prefetch fills.
  static constexpr int to_second_level = 2;
  static constexpr bool scaled = correction != Correction::none, in_groups = correction == Correction::groups;
  static constexpr int size = sizeof(typename Decoder::Stored);
  static constexpr int per_word = Decoder::per_word;
  static constexpr int per_stored = per_word * size / 4;

  int live_lanes(std::int64_t column) const { return std::min<std::int64_t>(word_lanes, columns_ - column); }

  /// Each of `words` has `count` k, which lie `spacing` elements apart.
  template <int count, int spacing = 1>
  [[gnu::always_inline]] void decode_step(const Words* words, const Words* scales, const Words* zero_points,
                                          Sink& sink) {
    constexpr auto least_scale = std::bit_cast<std::uint32_t>(least_scaled_bfloat16);
    Words scale = {}, zero_point = {};
    if constexpr (scaled) scale = *scales;
    if constexpr (in_groups) {
      zero_point = *zero_points;
      const Words size = scale & 0x7FFFFFFF;
      with_tiny_scales_ |= size & -(((size - least_scale) | (size + 0x00800000)) >> 31);
    } else if constexpr (scaled) {
      for (int i = 0; i < step_depth / count; ++i) with_tiny_scales_ |= words[i] & -((scale - least_scale) >> 31);
    }
#pragma GCC unroll 4
    for (int index = 0; index < step_depth; index += 2) {
      Reals first = {}, second = {};
      decoder_(words[index / count], index % count * spacing, first);
      decoder_(words[(index + 1) / count], (index + 1) % count * spacing, second);
      if constexpr (in_groups) {
        first -= reinterpret_cast<Reals>(zero_point);
        second -= reinterpret_cast<Reals>(zero_point);
      }
      if constexpr (scaled) {
        first *= reinterpret_cast<Reals>(scale);
        second *= reinterpret_cast<Reals>(scale);
      }
      if constexpr (in_groups && Sink::fears_tiny_scales) {
        round_to_bfloat16(first);
        round_to_bfloat16(second);
      }
      sink.take(index, first, second);
    }
    sink.advance();
  }

  Decoder decoder_;
  Words with_tiny_scales_ = {};
  const std::byte* data_;
  std::int64_t stride_;
  std::int64_t depth_;
  std::int64_t columns_;
  ScaleTable scales_, zero_points_;
  Sink::Target target_;
};

/// Gives all of `weights` to sinks. False if they have no decoder, or if the sink `fears_tiny_scales` and met one.
template <class Sink>
bool read_weights(const StoredWeights& weights, const typename Sink::Target& target) {
  return with_decoder(weights.dtype, [&]<class Decoder>(const Decoder& decoder) {
    bool is_read = false;
    constexpr bool has_nibbles = std::is_same_v<Decoder, NibbleDecoder>;
    const auto read = [&]<Correction correction>(std::integral_constant<Correction, correction>) {
      run_on_lanes([&] {
        WeightReader<Sink, Decoder, correction> reader(decoder, weights, target);
        if (!weights.lines.column_major) {
          reader.read_along_n();
        } else if (!has_nibbles || !weights.fragment_order) {
          reader.template read_along_k<false>();
        } else if constexpr (has_nibbles) {
          reader.template read_along_k<true>();
        }
        is_read = !(Sink::fears_tiny_scales && reader.met_tiny_scale());
      });
    };
    if (!weights.scales) {
      read(std::integral_constant<Correction, Correction::none>());
    } else if (weights.zero_points) {
      if constexpr (has_nibbles || std::is_same_v<Decoder, Int8Decoder>)
        read(std::integral_constant<Correction, Correction::groups>());
    } else if constexpr (sizeof(typename Decoder::Stored) == 1) {
      read(std::integral_constant<Correction, Correction::scales>());
    }
    return is_read;
  });
}

}  // namespace gemmsmith::cpu
