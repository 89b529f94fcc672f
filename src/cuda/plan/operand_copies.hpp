#pragma once

#include <vector>

#include "cuda/plan/step.hpp"
#include "cuda/plan/target.hpp"

namespace gemmsmith::cuda {

/// Plans a copy into the workspace for each operand that TMA cannot address, and points `product` at the copies.
/// All parts of A, and all of B, end up in one major.
std::vector<Step> copy_unaddressable_operands(problem::Product& product, const Target& target);

}  // namespace gemmsmith::cuda
