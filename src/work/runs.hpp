#pragma once

// A product of concats that one launch cannot read where they lie, as a launch for each run of parts that one can.

#include "work/builder.hpp"

namespace gemmsmith::work {

bool needs_runs(const ProductCall& call);
void multiply_in_runs(Builder& builder, const ProductCall& call);

/// For checking a call as a `Problem`: an operand of more than two parts becomes one tensor with no memory.
Arguments as_one_launch(Arguments arguments);

/// A copy of the dense parts of a concat, as one tensor.
TensorView joined_copy(Builder& builder, const Operand& operand);

}  // namespace gemmsmith::work
