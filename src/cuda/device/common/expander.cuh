#pragma once

// Loads narrow weights into registers, expands them, and writes them to a stage as a 16-bit B would lie there. In
// either major a panel is lines of 64 elements, and a thread takes packets of 16 bytes.

#include "cuda/device/common/fragment.hpp"
#include "cuda/device/common/ports.cuh"
#include "cuda/device/common/shared.cuh"
#include "cuda/device/common/weights.cuh"

namespace gemmsmith::device {

template <class Config, class Epilogue, u32 threads>
class Expander {
  template <Microscale kind>
  using Decoder = WeightDecoder<typename Config::Weight, typename Config::Wide, kind>;
  static constexpr bool microscaled = Epilogue::Microscales::words > 0;
  static constexpr int pairs = Decoder<Microscale::none>::pairs;
  static constexpr u32 per_packet = 8 * pairs;
  static constexpr u32 per_line = stage_depth / per_packet;
  static constexpr u32 per_panel = Config::tile_columns / Config::panels * per_line;
  static constexpr u32 rounds = divide_up(per_panel, threads);
  static constexpr u32 packets = Config::panels * rounds;

 public:
  /// The k steps to load together. A thread holds that many in flight, and as many again while it expands them.
  static constexpr u32 steps_at_once = packets <= (microscaled ? 2 : 4) ? 2 : 1;

  /// What a thread loads for one k step.
  struct Loaded {
    uint4 words[packets];
    u32 scales[packets] = {};
  };

  GEMMSMITH_DEVICE Expander(const Parameters& parameters, const Tile& tile) : geometry_(parameters.geometry) {
#pragma unroll
    for (u32 round = 0; round < rounds; ++round) {
      const u32 line = packet(round) / per_line;
      const u32 along = packet(round) % per_line * per_packet;
      const u32 column =
          tile.column * Config::interleave + (Config::b_k_major ? line : line / stage_depth * stage_depth + along);
      const u32 k = Config::b_k_major ? along : line % stage_depth;
      const bool exists = has(round) && column < geometry_.width * Config::interleave && k < geometry_.depth;
      steps_[round] = exists ? divide_up(geometry_.depth - k, stage_depth) : 0;
      const auto find = [&]<class Port>(Source& source) {
        const GlobalMatrix<Port> matrix(parameters, tile);
        source.starts[Port::word * rounds + round] = reinterpret_cast<const u8*>(matrix.at(column, k));
        source.strides[Port::word] = matrix.column_offset(stage_depth) - matrix.column_offset(0);
      };
      Epilogue::Weights::for_each([&]<class Port>() { find.template operator()<Port>(weights_); });
      Epilogue::Microscales::for_each([&]<class Port>() { find.template operator()<Port>(scales_); });
    }
  }

  /// Starts the loads of one step. Those of a step after the last are zeros.
  GEMMSMITH_DEVICE void fetch(u32 step, Loaded& loaded) const {
    // A second segment of A meets the same weights.
    if (Config::segments > 1 && step >= geometry_.first_k_steps) step -= geometry_.first_k_steps;
#pragma unroll
    for (u32 i = 0; i < packets; ++i) {
      const bool exists = step < steps_[i % rounds];
      loaded.words[i] = load_weights(weights_.at(i, step), exists);
      if constexpr (microscaled) loaded.scales[i] = exists ? *scales_.at(i, step) : unit_scale;
    }
  }

  /// `panels` is where B starts in shared memory.
  static GEMMSMITH_DEVICE void write(const Loaded& loaded, u32 panels) {
    u32 greatest = 0;
#pragma unroll
    for (const u32 scale : loaded.scales) greatest = max(greatest, scale);
    if (pairs == 4 && greatest <= greatest_small_scale) {
      write<Microscale::small>(loaded, panels);
    } else {
      write<microscaled ? Microscale::any : Microscale::none>(loaded, panels);
    }
  }

 private:
  struct Source {
    const u8* starts[packets];
    i64 strides[Config::panels];

    GEMMSMITH_DEVICE const u8* at(u32 i, u32 step) const { return starts[i] + step * strides[i / rounds]; }
  };

  static GEMMSMITH_DEVICE u32 packet(u32 round) { return round * threads + threadIdx.x % threads; }
  static GEMMSMITH_DEVICE bool has(u32 round) { return per_panel % threads == 0 || packet(round) < per_panel; }

  template <Microscale kind>
  static GEMMSMITH_DEVICE void write(const Loaded& loaded, u32 panels) {
#pragma unroll
    for (u32 i = 0; i < packets; ++i) {
      if (!has(i % rounds)) continue;
      const Decoder<kind> decoder(loaded.scales[i]);
      const u32 panel = panels + i / rounds * per_panel * per_packet * 2;
      const u32 offset = swizzled(packet(i % rounds) * per_packet * 2, line_bytes);
#pragma unroll
      for (int group = 0; group < pairs; ++group) {
        const auto pair = [&](int j) {
          return decoder.neighbours(word_of(loaded.words[i], (4 * group + j) / pairs), j % pairs);
        };
        shared_at<uint4>(panel + (offset ^ 16 * group)) = {pair(0), pair(1), pair(2), pair(3)};
      }
    }
  }

  const Geometry& geometry_;
  Source weights_;
  Source scales_;
  /// In how many steps each round's packet exists.
  u32 steps_[rounds];
};

}  // namespace gemmsmith::device
