#pragma once

// A split K takes two steps, so that no block waits for another and the order of the sum is fixed. The first
// multiplies, and stores each split's sums side by side in the workspace. The second adds those and runs the epilogue.

#include <vector>

#include "cuda/plan/hopper_step.hpp"

namespace gemmsmith::cuda {

/// What the first step computes, as far as `fit` needs to know: its outputs have no place yet.
problem::Product partial_product(const problem::Product& product);

/// Both steps, for a `partial_product` that has been fitted. The workspace is `product`'s.
std::vector<Step> split_steps(const Fitted& fitted, int splits, problem::Product& product, const Target& target);

/// `wanted`, or fewer if some would have nothing to sum.
int usable_splits(const problem::Product& product, int wanted);

}  // namespace gemmsmith::cuda
