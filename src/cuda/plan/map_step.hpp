#pragma once

#include "cuda/plan/step.hpp"
#include "cuda/plan/target.hpp"

namespace gemmsmith::cuda {

/// Runs `product`'s epilogue on a product of zeros, without looking at its operands.
Step map_step(problem::Product product, const Target& target);

/// Copies each matrix of `from`, over the axes `batch`, to the one of `to`.
Step copy_step(const problem::Matrix& from, const problem::Matrix& to, const Dims& batch, const Target& target);

}  // namespace gemmsmith::cuda
