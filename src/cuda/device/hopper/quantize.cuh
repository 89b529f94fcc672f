#pragma once

// Quantizes 16 rows of an output, each of which is one block. A quad of threads holds a row.

#include "cuda/device/common/block_scale.cuh"
#include "cuda/device/common/fragment.hpp"
#include "cuda/device/hopper/roles.cuh"

namespace gemmsmith::device {

/// Stores the scales of the blocks at `origin`, and turns `Port`'s words in their patches into the ones to store.
template <class Config, class Port, class List>
GEMMSMITH_DEVICE void quantize_blocks(const Parameters& parameters, const Tile& origin,
                                      Words<List> (*words)[patch_positions]) {
  constexpr int patches = Port::block_columns / patch_size;
  using Map = FragmentMap<Config::interleave>;
  using Scale = BlockScale<typename Port::Element>;
  static_assert(Config::chunk_width == quantized_columns && Port::lanes == 1 && Map::rows == 2);
  const auto for_each_word = [&](const auto& visit) {
#pragma unroll
    for (int index = 0; index < patches * patch_positions; ++index) {
      const int patch = index / patch_positions;
      const int i = index % patch_positions;
      visit(words[patch][i].at[Port::word], Map::row(0, i) / 8, patch * patch_size + Map::column(thread_in_warp(), i));
    }
  };

  const u32 width = parameters.geometry.width;
  if (origin.column + Port::block_columns > width) {
    for_each_word([&](u32& word, int, u32 column) { word = origin.column + column < width ? word : 0; });
  }
  float greatest[Map::rows] = {};
  for_each_word([&](u32 word, int row, u32) { greatest[row] = maximum(greatest[row], fabsf(__uint_as_float(word))); });

  const GlobalMatrix<typename Port::Scales> matrix(parameters, origin);
  Scale scales[Map::rows];
#pragma unroll
  for (int i = 0; i < Map::rows; ++i) {
    greatest[i] = maximum(greatest[i], __shfl_xor_sync(~0U, greatest[i], 1));
    greatest[i] = maximum(greatest[i], __shfl_xor_sync(~0U, greatest[i], 2));
    scales[i] = Scale::fitting(greatest[i], Port::floor, Port::power_of_two);
    const u32 row = origin.row + Map::row(thread_in_warp(), i * Map::run);
    if (thread_in_warp() % 4 == 0 && matrix.contains(row, origin.column))
      *matrix.at(row, origin.column) = Port::Scales::Element::from_word(__float_as_uint(scales[i].value()));
  }
  for_each_word([&](u32& word, int row, u32) { word = scales[row].word_of(__uint_as_float(word)); });
}

}  // namespace gemmsmith::device
