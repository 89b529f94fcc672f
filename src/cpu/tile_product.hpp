#pragma once

#include "cpu/config.hpp"
#include "cpu/tiling.hpp"

namespace gemmsmith::cpu {

/// Sets `sums` to one tile of A·B, taking `step` of its k at a time. A row of the sums has the tile's columns of each
/// of B's panels in turn. They are int32 if the epilogue says so.
void multiply_tile(const problem::Product& product, const problem::Bindings& bindings, const Config& config,
                   const Tile& tile, std::int64_t step, const Sums& sums);

/// Adds `count` sums over another part of k to `total`.
void add_sums(const epilogue::Program& program, const float* part, std::int64_t count, float* total);

/// Where `multiply_tile` left one lane of the product.
Block lane_of_sums(const epilogue::Program& program, const Tile& tile, const Sums& sums, int lane);

}  // namespace gemmsmith::cpu
