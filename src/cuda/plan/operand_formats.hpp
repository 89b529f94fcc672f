#pragma once

#include <vector>

#include "cuda/plan/step.hpp"
#include "cuda/plan/target.hpp"

namespace gemmsmith::cuda {

/// Plans the copies that leave `product` with operands of types that the tensor cores multiply together, and with only
/// such scales as a stage can carry.
std::vector<Step> convert_operands(problem::Product& product, const Target& target);

/// Whether each step's sums are made afresh and added to the totals, in a product that has been converted.
bool promotes(const problem::Product& product);

}  // namespace gemmsmith::cuda
