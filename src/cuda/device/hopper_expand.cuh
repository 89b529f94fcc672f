#pragma once

// A fourth group of warps, for narrow weights: it loads B into registers, expands it, and writes the stage that TMA
// would have. In either major a panel is lines of 64 elements, and a thread takes pieces of 16 bytes.

#include "fragment.hpp"
#include "hopper_operands.cuh"
#include "hopper_schedule.cuh"
#include "weights.cuh"

namespace gemmsmith::device {

template <class Config, class Epilogue>
class Expander {
  using Decoder = WeightDecoder<typename Config::Weight, typename Config::Wide,
                                (Epilogue::Microscales::words > 0 ? Microscale::any : Microscale::none)>;
  static constexpr u32 threads = warps_per_group * warp_size;
  static constexpr u32 per_piece = 8 * Decoder::pairs;
  static constexpr u32 per_line = stage_depth / per_piece;
  static constexpr u32 per_panel = Config::tile_columns / Config::panels * per_line;
  static constexpr u32 rounds = divide_up(per_panel, threads);

 public:
  /// Starts this thread's loads of one step. Those of a step after the last are zeros.
  GEMMSMITH_DEVICE void fetch(const Parameters& parameters, const Tile& tile, u32 step) {
    const Geometry& geometry = parameters.geometry;
    // A second segment of A meets the same weights.
    if (Config::segments > 1 && step >= geometry.first_k_steps) step -= geometry.first_k_steps;
#pragma unroll
    for (u32 round = 0; round < rounds; ++round) {
      const u32 line = piece(round) / per_line;
      const u32 along = piece(round) % per_line * per_piece;
      const u32 column =
          tile.column * Config::interleave + (Config::b_k_major ? line : line / stage_depth * stage_depth + along);
      const u32 k = step * stage_depth + (Config::b_k_major ? along : line % stage_depth);
      const bool exists = has(round) && column < geometry.width * Config::interleave && k < geometry.depth;
      Epilogue::Weights::for_each([&]<class Port>() {
        words_[Port::word][round] = load_weights(GlobalMatrix<Port>(parameters, tile).at(column, k), exists);
      });
      Epilogue::Microscales::for_each([&]<class Port>() {
        scales_[Port::word][round] = exists ? *GlobalMatrix<Port>(parameters, tile).at(column, k) : unit_scale;
      });
    }
  }

  GEMMSMITH_DEVICE void fill(const StageRing<Config>& ring) const {
    ring.wait_until_empty();
#pragma unroll
    for (u32 i = 0; i < Config::panels * rounds; ++i) {
      const u32 panel = i / rounds;
      const u32 round = i % rounds;
      const u32 start =
          ring.slot() * Stage<Config>::bytes + Stage<Config>::a_bytes + panel * Stage<Config>::Panel::bytes;
      if (has(round)) write(words_[panel][round], Decoder(scales_[panel][round]), start, piece(round) * per_piece * 2);
    }
    // The fence for wgmma is left to those who multiply. Here it would wait for the next steps' loads.
    __syncwarp();
    if (elect_one()) ring.full().arrive();
  }

 private:
  static GEMMSMITH_DEVICE u32 piece(u32 round) { return round * threads + threadIdx.x % threads; }
  static GEMMSMITH_DEVICE bool has(u32 round) { return per_panel % threads == 0 || piece(round) < per_panel; }

  static GEMMSMITH_DEVICE void write(const uint4& words, const Decoder& decoder, u32 panel, u32 offset) {
#pragma unroll
    for (int chunk = 0; chunk < Decoder::pairs; ++chunk) {
      u32 pairs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i)
        pairs[i] = decoder.pair(word_of(words, (4 * chunk + i) / Decoder::pairs), i % Decoder::pairs);
      const auto in_order = [&](int i) {
        return Decoder::in_order ? pairs[i] : halves_of(pairs[i % 2 * 2], pairs[i % 2 * 2 + 1], i >= 2);
      };
      shared_at<uint4>(panel + (swizzled(offset, line_bytes) ^ 16 * chunk)) = {in_order(0), in_order(1), in_order(2),
                                                                               in_order(3)};
    }
  }

  uint4 words_[Config::panels][rounds];
  u32 scales_[Config::panels][rounds] = {};
};

/// Each of two sets of registers is loaded two steps ahead.
template <class Config, class Epilogue>
GEMMSMITH_DEVICE void expand_weights(const Parameters& parameters) {
  StageRing<Config> ring;
  TileSchedule<Config> tiles(parameters.geometry);
  for (Tile tile; tiles.next(tile);) {
    const Span steps = TileWork<Config>{parameters.geometry, tile}.step_span();
    Expander<Config, Epilogue> sets[2];
    sets[0].fetch(parameters, tile, steps.begin);
    sets[1].fetch(parameters, tile, steps.begin + 1);
#pragma unroll 1
    for (u32 step = steps.begin; step < steps.end;) {
#pragma unroll
      for (auto& set : sets) {
        if (step == steps.end) break;
        set.fill(ring);
        ring.advance();
        set.fetch(parameters, tile, ++step + 1);
      }
    }
  }
}

}  // namespace gemmsmith::device
