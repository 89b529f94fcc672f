#pragma once

// Decodes weights of any type and major into vectors of 16 columns, and hands those to a sink.

#include <algorithm>
#include <bit>

#include "core/arithmetic.hpp"
#include "cpu/stored_weights.hpp"
#include "cpu/word_decoders.hpp"

namespace gemmsmith::cpu {

/// A `Sink` is made from its `Target`, a column and a k, for one run of steps down those 16 columns. For each step it
/// gets `take(index, first, second)` with the weights of k `index` and the next, and then `advance()`.
/// A sink that `fears_tiny_scales` feeds bfloat16 instructions. What lies past the block's edges is decoded
/// from zero bits.
template <class Sink, class Decoder, bool scaled>
class WeightReader {
 public:
  WeightReader(const Decoder& decoder, const StoredWeights& weights, const Sink::Target& target)
      : decoder_(decoder),
        data_(static_cast<const std::byte*>(weights.lines.data)),
        stride_(weights.lines.stride * size),
        depth_(weights.depth),
        columns_(weights.lines.columns),
        table_(weights.scales.value_or(ScaleTable())),
        target_(target) {}

  /// Transposes each square of 16 lines' words, so that a lane has a column.
  [[gnu::always_inline]] void read_along_k() {
    constexpr std::int64_t line_bytes = sizeof(Words), step_words = step_depth / per_word;
    const std::int64_t bytes = depth_ / per_stored * size;
    for (std::int64_t column = 0; column < columns_; column += word_lanes) {
      const std::byte* lines = data_ + column * stride_;
      const Words* scales = scaled ? table_.slabs.at(0, column) : nullptr;
      std::int64_t scales_left = table_.depth - table_.skipped;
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
          if (scaled && scales_left == 0) {
            scales += Slabs::row_vectors;
            scales_left = table_.depth;
          }
          scales_left -= step_depth;
          decode_step<per_word>(square + word, scales, sink);
        }
      }
    }
  }

  /// Columns lie side by side already, so each stored element only has to become a word.
  [[gnu::always_inline]] void read_along_n() {
    constexpr int step_lines = step_depth / per_stored;
    const std::int64_t ahead = round_up(ceil_div(8192, columns_ * size), step_lines) * stride_;
    for (std::int64_t k = 0; k < depth_; k += step_depth) {
      const std::int64_t lines = (depth_ - k) / per_stored, scale_row = (k + table_.skipped) / table_.depth;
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
        decode_step<per_stored>(words, scaled ? table_.slabs.at(scale_row, column) : nullptr, sink);
      }
    }
  }

  /// Whether a value other than 0 met a scale below `least_scaled_bfloat16`.
  [[gnu::always_inline]] bool met_tiny_scale() const {
    std::uint32_t any = 0;
    for (int lane = 0; lane < word_lanes; ++lane) any |= with_tiny_scales_[lane];
    return any != 0;
  }

 private:
  /// Which cache a prefetch fills.
  static constexpr int to_second_level = 2;
  static constexpr int size = sizeof(typename Decoder::Stored);
  static constexpr int per_word = Decoder::per_word;
  static constexpr int per_stored = per_word * size / 4;

  int live_lanes(std::int64_t column) const { return std::min<std::int64_t>(word_lanes, columns_ - column); }

  /// Each of `words` has `count` k.
  template <int count>
  [[gnu::always_inline]] void decode_step(const Words* words, const Words* scales, Sink& sink) {
    constexpr auto least_scale = std::bit_cast<std::uint32_t>(least_scaled_bfloat16);
    Words scale = {};
    if constexpr (scaled) {
      scale = *scales;
      for (int i = 0; i < step_depth / count; ++i) with_tiny_scales_ |= words[i] & -((scale - least_scale) >> 31);
    }
#pragma GCC unroll 4
    for (int index = 0; index < step_depth; index += 2) {
      Reals first = {}, second = {};
      decoder_(words[index / count], index % count, first);
      decoder_(words[(index + 1) / count], (index + 1) % count, second);
      if constexpr (scaled) {
        first *= reinterpret_cast<Reals>(scale);
        second *= reinterpret_cast<Reals>(scale);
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
  ScaleTable table_;
  Sink::Target target_;
};

/// Gives all of `weights` to sinks. False if they have no decoder, or if the sink `fears_tiny_scales` and met one.
template <class Sink>
bool read_weights(const StoredWeights& weights, const typename Sink::Target& target) {
  return with_decoder(weights.dtype, [&]<class Decoder>(const Decoder& decoder) {
    bool is_read = false;
    const auto read = [&]<bool scaled>(std::bool_constant<scaled>) {
      run_on_lanes([&] {
        WeightReader<Sink, Decoder, scaled> reader(decoder, weights, target);
        weights.lines.column_major ? reader.read_along_k() : reader.read_along_n();
        is_read = !(Sink::fears_tiny_scales && reader.met_tiny_scale());
      });
    };
    if (!weights.scales) {
      read(std::false_type());
    } else if constexpr (sizeof(typename Decoder::Stored) == 1) {
      read(std::true_type());
    }
    return is_read;
  });
}

}  // namespace gemmsmith::cpu
