#pragma once

#include <vector>

#include "cuda/plan/common/step.hpp"

namespace gemmsmith::cuda {

/// Has the last of `steps`, if there are any, write partial results of reductions, and folds them: in that kernel if
/// they are few, and otherwise in steps of their own.
void finish_reductions(problem::Product& product, const Target& target, std::vector<Step>& steps);

}  // namespace gemmsmith::cuda
