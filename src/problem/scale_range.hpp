#pragma once

// Beside float16, a GPU multiplies fine scales into a float16 copy of their operand, whose range may not hold the
// result. So such scales are split in two first: a power of two for each line, which the epilogue applies in float32,
// and the rest, which puts the line's greatest values near the top of float16's range.

#include <vector>

#include "problem/validated.hpp"

namespace gemmsmith::problem {

/// Whether `scales`, which have k as their rows, would pass through `other`, the other operand's type, and need this.
bool needs_rescaling(const Matrix& scales, DType other);

/// Replaces `scales` by the rest, and returns the powers of two, which are the same in every row. `values` is the type
/// that the scales are for.
Matrix rescale(Matrix& scales, DType values, Product& owner, std::vector<Preparation>& preparations);

}  // namespace gemmsmith::problem
