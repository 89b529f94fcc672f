#pragma once

#include <optional>

#include "gemmsmith/tensor.hpp"

namespace gemmsmith::problem {

/// The transpose of `combine`: `out[r]` is the sum of `weights[t, j] · terms[t]` over the slots with `rows[t, j] == r`,
/// in fp32 and in the order of the slots. An index outside `out` adds nothing. Only backward passes use it.
struct Scatter {
  /// (T, N), in float32, bfloat16 or float16.
  TensorView terms;
  /// (T, k) and contiguous, like the float32 weights.
  TensorView rows;
  std::optional<TensorView> weights;
  /// (R, N), contiguous and not empty.
  TensorView out;
};

/// `out[r, columns[r]] = values[r]`, where that column exists. Only a loss uses it.
struct Put {
  /// Contiguous, with one element for each row: of 16 bits, and int32.
  TensorView values, columns;
  /// A matrix of the values' type whose columns are adjacent. It is not empty.
  TensorView out;
};

}  // namespace gemmsmith::problem
