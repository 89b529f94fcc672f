#pragma once

// Reduces a math warp's 16 rows of a tile: down each column patch by patch, and along the rows over all patches.

#include "cuda/device/common/fragment.hpp"
#include "cuda/device/common/reductions.cuh"
#include "cuda/device/hopper/roles.cuh"

namespace gemmsmith::device {

template <class Config, class Outputs>
class SlabReduction {
  using Map = FragmentMap<Config::interleave>;
  static_assert(piece_rows == patch_size);

 public:
  GEMMSMITH_DEVICE explicit SlabReduction(const Parameters& parameters) : parameters_(parameters) {}

  /// Takes in the patch whose first position is `origin`.
  template <class Port>
  GEMMSMITH_DEVICE void add(const Tile& origin, const Words<Outputs> (&words)[patch_positions]) {
    const Partials<Config, Port> partials(parameters_, origin);
    const auto row = [&](int i) { return origin.row + Map::row(thread_in_warp(), i); };
    const auto column = [&](int i) { return origin.column + Map::column(thread_in_warp(), i); };
#pragma unroll
    for (int index = 0; index < patch_positions * Port::lanes; ++index) {
      const int i = index / Port::lanes;
      const int lane = index % Port::lanes;
      const auto term = [&](int at) { return partials.term(row(at), column(at), words[at].at[Port::word + lane]); };
      if constexpr (Port::across_columns) {
        totals_.template add<Port>(Port::across_rows ? 0 : Map::row(0, i) / 8, 0, term(i));
      } else if constexpr (!Port::across_rows) {
        partials.template write<0>(row(i), column(i), lane, term(i));
      } else if (Map::row(0, i) == 0) {
        const u32 total = Map::rows == 1 ? term(i) : Fold<Port>::of(term(i), term(i + Map::run));
        partials.template write<Map::row_threads>(row(i), column(i), lane, total);
      }
    }
  }

  /// After the last patch of these rows, which lies in the chunk at `origin`.
  GEMMSMITH_DEVICE void finish(Tile origin) {
    origin.column -= Config::tile_width - Config::chunk_width;
    Outputs::template for_each_with<Access::reduced>([&]<class Port>() {
      if constexpr (Port::across_columns) {
        constexpr u32 threads = Port::across_rows ? warp_size - 1 : (warp_size - 1) & ~Map::row_threads;
#pragma unroll
        for (int i = 0; i < (Port::across_rows ? 1 : Map::rows); ++i) {
          Partials<Config, Port>(parameters_, origin)
              .template write<threads>(origin.row + Map::row(thread_in_warp(), i * Map::run), origin.column, 0,
                                       totals_.template take<Port>(i));
        }
      }
    });
  }

 private:
  const Parameters& parameters_;
  Totals<Outputs, Map::rows> totals_;
};

}  // namespace gemmsmith::device
