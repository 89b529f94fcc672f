#pragma once

// Turns a block of A or B into what a matrix library takes.

#include <optional>

#include "cpu/block.hpp"
#include "cpu/cover.hpp"
#include "cpu/multiplier.hpp"
#include "cpu/scratch.hpp"
#include "cpu/sparse24.hpp"

namespace gemmsmith::cpu {

/// Some rows and columns of an operand.
struct OperandBlock {
  /// If they are `packed` or `sparse`, this gives only their sizes and strides.
  Block values;
  std::optional<Cover> packed = {};
  std::optional<Cover> scales = {};
  std::optional<SparseLines> sparse = {};
  /// They are subtracted before any scale.
  std::optional<Cover> zero_points = {};

  /// Some of its k, which are the rows of B and the columns of A.
  OperandBlock part(Range rows, Range columns) const;
};

/// The block where it lies and in its own type, if BLAS can address it.
std::optional<Factor> in_place(const Block& block);

/// An fp32 copy of the block in `scratch`, less any zero points and times any scales. It keeps the block's major where
/// it can.
Factor widened(const OperandBlock& operand, Scratch& scratch);

/// Below this, a scaled value is not handed to bfloat16 instructions, which flush small operands and products to zero.
constexpr float least_scaled_bfloat16 = 0x1p-64F;

/// The same rounded to `dtype`, with no gaps between its lines. It is copied only if it has to be.
/// There is none in bfloat16 if scales make a value too small.
std::optional<Factor> without_gaps(const OperandBlock& operand, DType dtype, Scratch& scratch);

}  // namespace gemmsmith::cpu
