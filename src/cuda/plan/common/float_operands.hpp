#pragma once

// float32 operands for a kernel that can take A through registers in either major, but reads B from shared memory.

#include <vector>

#include "cuda/plan/common/orientation.hpp"
#include "cuda/plan/common/step.hpp"

namespace gemmsmith::cuda {

/// Whether its A may go that way: it is float32, and no scales vary along K.
bool can_hold_a(const problem::Product& product);

/// The orientation in which B needs no copy, or else is much the smaller operand.
Oriented spare_larger_operand(const Oriented& given);

/// Replaces B by its terms in the workspace: see cuda/device/common/terms.cuh.
std::vector<Step> convert_to_terms(problem::Product& product, const Target& target);

}  // namespace gemmsmith::cuda
