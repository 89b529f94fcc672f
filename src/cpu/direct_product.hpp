#pragma once

// Multiplies a few rows by each weight as it is decoded. For so few, writing the weights out for a library would take
// longer than the product.

#include "cpu/multiplier.hpp"
#include "cpu/operand.hpp"

namespace gemmsmith::cpu {

constexpr int most_direct_rows = 8;

/// A `Multiply` in `a`'s type, `dtype`, for CPUs that multiply packed weights of that type. False, with nothing done,
/// if `b` cannot be decoded where it lies, or if its scales are too small for bfloat16.
bool multiply_directly(const Factor& a, DType dtype, const OperandBlock& b, const Sums& sums, bool add);

}  // namespace gemmsmith::cpu
