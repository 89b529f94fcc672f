#pragma once

// What one thread of the `quantize` kernel holds of a tile, and how it loads and stores that.

#include "cuda/device/common/math.cuh"
#include "cuda/device/quantize/parameters.hpp"

namespace gemmsmith::device {

/// A thread's first position along an axis, and how far from there its tile goes, in all and before a ragged end.
struct Reach {
  u32 first;
  int all, live;
};

/// `Config::rows` consecutive rows, with `Config::runs` runs of each.
template <class Config>
class HeldTile {
 public:
  using Tensor = QuantizeParameters::Tensor;
  static constexpr int rows = Config::rows, runs = Config::runs, run = quantize_run;
  /// The columns from one of a thread's runs to its next.
  static constexpr int pitch = Config::across * run;

  /// What lies beyond the live elements reads as 0, which changes no scale.
  GEMMSMITH_DEVICE HeldTile(const Tensor& source, i64 offset, Reach down, Reach across) {
    const u8* start = source.data + offset + down.first * source.row_bytes + across.first * source.column_bytes;
    if (source.in_vectors && has_whole_runs(across.live)) {
      for_each_run([&](int r, int j) {
        const auto* from = reinterpret_cast<const uint4*>(start + r * source.row_bytes) + j * pitch * words / 4 / run;
#pragma unroll
        for (int i = 0; i < words; i += 4) {
          const uint4 loaded = r < down.live && j * pitch < across.live ? from[i / 4] : uint4{};
          u32* to = words_[r][j] + i;
          to[0] = loaded.x, to[1] = loaded.y, to[2] = loaded.z, to[3] = loaded.w;
        }
      });
      return;
    }
    for_each_run([&](int r, int j) {
      const u8* from = start + r * source.row_bytes + j * pitch * source.column_bytes;
      const int count = r < down.live ? across.live - j * pitch : 0;
#pragma unroll
      for (int i = 0; i < run; ++i, from += source.column_bytes) {
        const Stored stored = i < count ? *reinterpret_cast<const Stored*>(from) : Stored{};
        if constexpr (!in_pairs) {
          words_[r][j][i] = Source::to_word(stored);
        } else {
          words_[r][j][i / 2] = i % 2 == 0 ? stored : words_[r][j][i / 2] | u32{stored} << 16;
        }
      }
    });
  }

  GEMMSMITH_DEVICE float at(int r, int j, int i) const {
    if constexpr (in_pairs) {
      const u32 pair = words_[r][j][i / 2];
      return __uint_as_float(i % 2 == 0 ? Source::low_word(pair) : Source::high_word(pair));
    } else {
      return __uint_as_float(words_[r][j][i]);
    }
  }

  template <class Visit>
  static GEMMSMITH_DEVICE void for_each_run(const Visit& visit) {
#pragma unroll
    for (int r = 0; r < rows; ++r) {
#pragma unroll
      for (int j = 0; j < runs; ++j) visit(r, j);
    }
  }

  /// Stores `word_at(r, j, i)` in the `height` by `width` elements from `start` on that are this thread's. Elements
  /// that share a byte lie along the lines that it stores.
  template <class Word>
  static GEMMSMITH_DEVICE void store(const Tensor& values, u8* start, int height, int width, const Word& word_at) {
    // A thread that stores down the columns has a square, so its lines are as long either way.
    constexpr bool down = Config::stores_down;
    static_assert(!down || (rows == run && runs == 1));
    const i64 line_bytes = down ? values.column_bytes : values.row_bytes;
    const i64 step = down ? values.row_bytes : values.column_bytes;
    const int lines = down ? width : height, length = down ? height : width;
    for_each_run([&](int line, int j) {
      const auto pair = [&](int i) -> u32 {
        return down ? Config::Values::pack(word_at(i, 0, line), word_at(i + 1, 0, line))
                    : Config::Values::pack(word_at(line, j, i), word_at(line, j, i + 1));
      };
      constexpr int per_byte = Config::per_byte, pair_bits = 16 / per_byte;
      uint2 bytes{pair(0) | pair(2) << pair_bits, pair(4) | pair(6) << pair_bits};
      if constexpr (per_byte == 2) bytes = {bytes.x | bytes.y << 16, 0};
      u8* to = start + line * line_bytes + j * pitch / per_byte * step;
      const int count = line < lines ? min(length - j * pitch, run) : 0;
      if (values.in_vectors && count == run) {
        if constexpr (per_byte == 2) {
          *reinterpret_cast<u32*>(to) = bytes.x;
        } else {
          *reinterpret_cast<uint2*>(to) = bytes;
        }
        return;
      }
#pragma unroll 1
      for (int i = 0; i * per_byte < count; ++i) to[i * step] = (i < 4 ? bytes.x : bytes.y) >> i % 4 * 8;
    });
  }

 private:
  using Source = typename Config::Source;
  using Stored = typename Source::Stored;
  static constexpr bool in_pairs = sizeof(Stored) == 2;
  static constexpr int words = in_pairs ? run / 2 : run;

  static GEMMSMITH_DEVICE bool has_whole_runs(int width) { return width % pitch >= run || width % run == 0; }

  u32 words_[rows][runs][words];
};

}  // namespace gemmsmith::device
