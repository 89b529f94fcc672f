#pragma once

#include "cuda/plan/step.hpp"
#include "cuda/plan/target.hpp"

namespace gemmsmith::cuda {

/// Runs `product`'s epilogue on zeros or on its row sum, without looking at its operands.
Step map_step(problem::Product product, const Target& target);

}  // namespace gemmsmith::cuda
