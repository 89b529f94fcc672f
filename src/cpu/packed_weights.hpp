#pragma once

// Decodes a block of B straight into the layout that oneDNN's kernels read, so that the library copies nothing.

#include "cpu/multiplier.hpp"
#include "cpu/operand.hpp"
#include "cpu/scratch.hpp"
#include "gemmsmith/tensor.hpp"

namespace gemmsmith::cpu {

/// Whether blocks of such a B are packed in one pass. Others are converted into a copy first.
bool packs_directly(const problem::Matrix& b, const problem::Matrix* scales);

/// The block times its scales as packed weights of `dtype`, which must have enough bits, in `scratch`. Null for
/// bfloat16 if scales make a value too small.
const void* pack_weights(const OperandBlock& b, DType dtype, Scratch& scratch);

}  // namespace gemmsmith::cpu
