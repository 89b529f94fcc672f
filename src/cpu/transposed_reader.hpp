#pragma once

// Decodes a transposed weight for the sinks of weight_reader.hpp.

#include <algorithm>
#include <type_traits>

#include "cpu/transposed_weights.hpp"
#include "cpu/word_decoders.hpp"
#include "cuda/device/common/nibbles.hpp"

namespace gemmsmith::cpu {

template <class Sink, class Decoder>
class TransposedReader {
 public:
  TransposedReader(const Decoder& decoder, const TransposedWeights& weights, const Sink::Target& target)
      : decoder_(decoder), weights_(weights), target_(target) {
    for (int column = 0; column < device::fragment_run; ++column) {
      const int nibble = weights.fragment_order ? device::fragment_nibble(column) : column;
      bytes_[column / word_lanes][column % word_lanes] = nibble / 2;
      shifts_[column / word_lanes][column % word_lanes] = nibble % 2 * 4;
    }
  }

  /// A few lines at a time stay in the first cache while each vector of their columns is decoded.
  [[gnu::always_inline]] void read() {
    constexpr std::int64_t lines_at_once = 4 * step_depth;
    const Range depth{0, weights_.lines.rows};
    for (std::int64_t k = 0; k < depth.size; k += lines_at_once) {
      const Range next = depth.piece(k + lines_at_once, lines_at_once);
      if (next.size > 0) prefetch(weights_.lines.part(next, {0, weights_.lines.columns}));
      for (std::int64_t column = 0; column < weights_.columns; column += word_lanes)
        read_vectors(depth.piece(k, lines_at_once), column);
    }
  }

 private:
  static constexpr bool has_nibbles = std::is_same_v<Decoder, NibbleDecoder>;

  [[gnu::always_inline]] void read_vectors(Range ks, std::int64_t column) {
    const Block& lines = weights_.lines;
    const std::int64_t byte = has_nibbles ? column / device::fragment_run * word_lanes : column;
    const int live = std::min<std::int64_t>(word_lanes, lines.columns - byte);
    const Words bytes = bytes_[column / word_lanes % 2], shifts = shifts_[column / word_lanes % 2];
    const auto start_of = [&](const LineTable& table) { return table.data + (column + table.skipped) / table.width; };
    const float *scales = start_of(weights_.scales), *zero_points = start_of(weights_.zero_points);
    const std::byte* first = lines.data + byte;
    const std::int64_t stride = lines.row_stride;
    const std::int64_t scales_stride = weights_.scales.stride, zeros_stride = weights_.zero_points.stride;
    const auto decode = [&](std::int64_t k, Reals& reals) {
      if (k >= ks.end()) return;
      Words words;
      load_widened(first + k * stride, 1, live, words);
      if constexpr (has_nibbles) {
        Words spread;
        look_up(words, bytes, spread);
        words = spread >> shifts;
      }
      decoder_(words, 0, reals);
      reals = (reals - zero_points[k * zeros_stride]) * scales[k * scales_stride];
      if constexpr (Sink::fears_tiny_scales) round_to_bfloat16(reals);
    };
    Sink sink(target_, column, ks.first);
    for (std::int64_t k = ks.first; k < ks.end(); k += step_depth) {
#pragma GCC unroll 4
      for (int index = 0; index < step_depth; index += 2) {
        Reals even = {}, odd = {};
        decode(k + index, even);
        decode(k + index + 1, odd);
        sink.take(index, even, odd);
      }
      sink.advance();
    }
  }

  Decoder decoder_;
  TransposedWeights weights_;
  Sink::Target target_;
  /// For each half of a run of 4-bit values: which of its 16 bytes each column is in, and from which bit on.
  Words bytes_[2] = {}, shifts_[2] = {};
};

/// Gives all of `weights` to sinks. False if they have no decoder.
template <class Sink>
bool read_transposed(const TransposedWeights& weights, const typename Sink::Target& target) {
  return with_decoder(weights.lines.dtype, [&]<class Decoder>(const Decoder& decoder) {
    bool is_read = false;
    if constexpr (sizeof(typename Decoder::Stored) == 1) {
      run_on_lanes([&] {
        TransposedReader<Sink, Decoder>(decoder, weights, target).read();
        is_read = true;
      });
    }
    return is_read;
  });
}

}  // namespace gemmsmith::cpu
