#pragma once

#include "cpu/multiplier.hpp"
#include "cpu/strip_program.hpp"
#include "cpu/tiling.hpp"

namespace gemmsmith::cpu {

/// Runs the epilogue on the sums of one tile, and writes the tile's part of every output.
void finish_tile(const problem::Product& product, const problem::Bindings& bindings, const StripProgram& strips,
                 const Tiling& tiling, const Tile& tile, const Sums& sums);

}  // namespace gemmsmith::cpu
