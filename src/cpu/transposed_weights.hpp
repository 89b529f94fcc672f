#pragma once

// A block of a transposed weight, as an input's gradient meets it: each k is a line in memory, and has its own scales
// for groups of columns.

#include <optional>

#include "cpu/stored_weights.hpp"

namespace gemmsmith::cpu {

/// Scales or zero points as floats. Column c of line k has `data[k * stride + (c + skipped) / width]`.
struct LineTable {
  const float* data;
  std::int64_t stride;
  std::int64_t width;
  std::int64_t skipped;
};

struct TransposedWeights {
  /// Its rows are k. 4-bit values have two columns in each of its own, and start with a run of 32.
  Block lines;
  std::int64_t columns;
  bool fragment_order;
  LineTable scales, zero_points;
};

/// Whether blocks of its B usually have `transposed_weights`.
bool decodes_transposed(const problem::Product& product);

/// Nothing if the block is of another kind, or if it is for bfloat16 and a scale is too small or not finite. The tables
/// last until the thread's next call.
std::optional<TransposedWeights> transposed_weights(const OperandBlock& b, DType target);

}  // namespace gemmsmith::cpu
