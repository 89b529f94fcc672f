#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "epilogue/graph.hpp"

namespace gemmsmith::epilogue {

/// A width in quarters of N: 1, 2, 4 or 8. `any_width` is for a value that takes the width of whatever it meets.
using Quarters = int;
constexpr Quarters any_width = 0;
constexpr Quarters product_width = 4;

struct Widths {
  std::int64_t n = 0;
  /// Per input: `any_width` for one that broadcasts along the columns.
  std::vector<Quarters> inputs;
  /// Per output. It is never `any_width`.
  std::vector<Quarters> outputs;
  Quarters narrowest = product_width;

  std::int64_t columns(Quarters width) const { return n * width / product_width; }
};

/// Finds every value's width from the product's `n` columns and each input's, and refuses those that do not fit.
Widths infer_widths(const Graph& graph, std::int64_t n, std::span<const std::int64_t> input_columns);

}  // namespace gemmsmith::epilogue
