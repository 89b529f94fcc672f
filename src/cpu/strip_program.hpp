#pragma once

// An epilogue arranged for the interpreter, whose registers each hold one value for a strip of a tile.

#include <vector>

#include "problem/product.hpp"

namespace gemmsmith::cpu {

struct StripProgram {
  /// Instructions whose values are the same in every row. They run once for all the strips of some columns.
  std::vector<int> hoisted;
  /// The others, which run for each strip.
  std::vector<int> repeated;
  /// The register of each instruction's value. Values share one when their lives do not overlap.
  std::vector<int> register_of;
  int registers = 0;
  /// Whether some input or output is column-major, so that strips should be tall enough to use its cache lines.
  bool tall_strips = false;
};

StripProgram arrange(const problem::Product& product);

}  // namespace gemmsmith::cpu
