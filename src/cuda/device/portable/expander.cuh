#pragma once

// Loads narrow weights into registers, expands them, and writes them to a stage as a 16-bit B would lie there. In
// either major a panel is lines of 64 elements, and a thread takes packets of 16 bytes.

#include "cuda/device/common/shared.cuh"
#include "cuda/device/common/weight_packets.cuh"
#include "cuda/device/portable/stage.cuh"

namespace gemmsmith::device {

template <class Config, class Epilogue>
class Expander {
  using Groups = PacketGroups<Config, Epilogue>;
  static constexpr u32 threads = portable_threads<Config>;
  static constexpr int pairs = Groups::pairs_per_word;
  static constexpr u32 per_packet = 8 * pairs;
  static constexpr u32 per_line = stage_depth / per_packet;
  static constexpr u32 per_panel = Config::tile_columns / Config::panels * per_line;
  static constexpr u32 rounds = divide_up(per_panel, threads);
  static constexpr u32 packets = Config::panels * rounds;
  static_assert(per_panel % warp_size == 0, "whole warps decode");

 public:
  GEMMSMITH_DEVICE Expander(const Parameters& parameters, const Tile& tile, u32 first_step)
      : parameters_(parameters), tile_(tile) {
    const Geometry& geometry = parameters.geometry;
#pragma unroll
    for (u32 round = 0; round < rounds; ++round) {
      const u32 column = tile.column * Config::interleave + own_column(round), k = own_k(round);
      const bool exists = has(round) && column < geometry.width * Config::interleave && k < geometry.depth;
      steps_[round] = exists ? divide_up(geometry.depth - k, stage_depth) : 0;
      Epilogue::Weights::for_each([&]<class Port>() {
        const GlobalMatrix<Port> matrix(parameters, tile);
        starts_[Port::word * rounds + round] = matrix.at(column, k);
        strides_[Port::word] = matrix.column_offset(stage_depth) - matrix.column_offset(0);
      });
    }
    fetch(first_step);
  }

  /// Writes `step`, which has waited in registers since the last call, and starts to load the next.
  GEMMSMITH_DEVICE void copy(u32 step, u32 stage) {
    const bool is_small = Groups::may_be_small && Groups::are_small(groups_);
    is_small ? write<true>(stage) : write<false>(stage);
    fetch(step + 1);
  }

 private:
  /// A step after the last has zeros.
  GEMMSMITH_DEVICE void fetch(u32 step) {
    // A second segment of A meets the same weights.
    const u32 first_steps = parameters_.geometry.first_k_steps;
    if (Config::segments > 1 && step >= first_steps) step -= first_steps;
    u32 first_column = tile_.column * Config::interleave;
    // Keeps the compiler from holding the addresses of each packet's scales and zero points.
    asm volatile("" : "+r"(first_column));
#pragma unroll
    for (u32 i = 0; i < packets; ++i) {
      const u32 panel = i / rounds, round = i % rounds;
      const bool exists = step < steps_[round];
      words_[i] = load_weights(starts_[i] + step * strides_[panel], exists);
      ColumnGroups<Config, Epilogue> line;
      line.find(parameters_, tile_, panel, first_column + own_column(round));
      groups_[i] = line.template load<Config::b_k_major>(parameters_, panel, step * stage_depth + own_k(round), exists);
    }
  }

  static GEMMSMITH_DEVICE u32 packet(u32 round) { return round * threads + threadIdx.x; }
  static GEMMSMITH_DEVICE bool has(u32 round) { return per_panel % threads == 0 || packet(round) < per_panel; }

  /// Where this thread's packet starts within a panel and a step.
  static GEMMSMITH_DEVICE u32 along_line() { return threadIdx.x % per_line * per_packet; }
  static GEMMSMITH_DEVICE u32 own_column(u32 round) {
    const u32 line = packet(round) / per_line;
    return Config::b_k_major ? line : line / stage_depth * stage_depth + along_line();
  }
  static GEMMSMITH_DEVICE u32 own_k(u32 round) {
    return Config::b_k_major ? along_line() : packet(round) / per_line % stage_depth;
  }

  template <bool is_small>
  GEMMSMITH_DEVICE void write(u32 stage) const {
#pragma unroll
    for (u32 i = 0; i < packets; ++i) {
      if (!has(i % rounds)) continue;
      const u32 panel = stage + Config::b_values + i / rounds * per_panel * per_packet * 2;
      const u32 offset = swizzled(packet(i % rounds) * per_packet * 2, line_bytes);
#pragma unroll
      for (int octet = 0; octet < pairs; ++octet) {
        const auto pair = [&](int j) {
          return groups_[i].template neighbours<typename Config::Wide, is_small>(words_[i], 4 * octet + j);
        };
        shared_at<uint4>(panel + (offset ^ 16 * octet)) = {pair(0), pair(1), pair(2), pair(3)};
      }
    }
  }

  const Parameters& parameters_;
  const Tile& tile_;
  const u8* starts_[packets];
  i64 strides_[Config::panels];
  /// In how many steps each round's packet exists.
  u32 steps_[rounds];
  uint4 words_[packets];
  Groups groups_[packets];
};

}  // namespace gemmsmith::device
