#pragma once

#include <vector>

#include "cpu/tiling.hpp"

namespace gemmsmith::cpu {

/// The partial result of one reduced store over one tile. It is kept in doubles, as a tile has many terms.
class TileReduction {
 public:
  TileReduction(const epilogue::Store& store, const Tile& tile);

  /// Takes in one lane of some of the tile's positions, given row by row.
  void add(const float* values, int lane, Range rows, Range columns);
  /// Writes the tile's piece of `partials`.
  void write(const Block& partials, const Tiling& tiling) const;

 private:
  const epilogue::Store& store_;
  Tile tile_;
  std::int64_t rows_;
  std::int64_t columns_;
  std::vector<double> totals_;
};

/// Reads part of an input port that folds its terms, row by row.
void load_folded(const problem::Matrix& matrix, const epilogue::Reducer* fold, const problem::Bindings& bindings,
                 const Block& first_terms, float* to);

}  // namespace gemmsmith::cpu
