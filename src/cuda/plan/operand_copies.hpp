#pragma once

#include <cstddef>
#include <vector>

#include "cuda/plan/step.hpp"
#include "cuda/plan/target.hpp"

namespace gemmsmith::cuda {

struct OperandCopies {
  std::vector<Step> steps;
  std::size_t workspace_bytes = 0;
};

/// Plans a copy into the workspace for each operand that TMA cannot address, and points `product` at the copies.
OperandCopies copy_unaddressable_operands(problem::Product& product, const Target& target);

}  // namespace gemmsmith::cuda
