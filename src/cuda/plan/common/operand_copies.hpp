#pragma once

#include <vector>

#include "cuda/plan/common/step.hpp"

namespace gemmsmith::cuda {

/// Whether a kernel's loader could do `product`'s gather.
bool loader_can_gather(const problem::Product& product);

/// Plans the gathering of A into the workspace, and makes `product` one of that copy.
std::vector<Step> copy_gathered_operand(problem::Product& product, const Target& target);

/// Plans a copy into the workspace for each operand that a kernel cannot address, and points `product` at the copies.
/// All parts of A, and all of B, end up in one major.
std::vector<Step> copy_unaddressable_operands(problem::Product& product, KMajors needed, const Target& target);

}  // namespace gemmsmith::cuda
