#pragma once

// Reads the rows that indices pick, a block at a time. An index that is out of range is never followed.

#include "cpu/multiplier.hpp"
#include "cpu/scratch.hpp"
#include "cpu/tiling.hpp"

namespace gemmsmith::cpu {

/// A copy in `scratch`, of `source`'s type, of the rows that a column of `indices` picks.
Block gathered_rows(const Block& source, const Block& indices, Scratch& scratch);

/// Adds one tile of the product's `row_sum` to `sums`.
void add_row_sum(const problem::Product& product, const problem::Bindings& bindings, const Tile& tile,
                 const Sums& sums);

}  // namespace gemmsmith::cpu
