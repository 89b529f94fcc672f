#pragma once

// A split K takes two steps, so that no block waits for another and the order of the sum is fixed. The first
// multiplies, and stores each split's sums side by side in the workspace. The second adds those and runs the epilogue.

#include <functional>

#include "cuda/plan/common/costs.hpp"
#include "cuda/plan/common/step.hpp"

namespace gemmsmith::cuda {

/// What the first step computes, with outputs that have no place in the workspace yet.
problem::Product partial_product(const problem::Product& product);

/// The second step. It gives the sums of `multiply`, the first, their place in `product`'s workspace.
Step add_partials(Step& multiply, problem::Product& product, const Target& target);

/// Whether the planner should consider a split that was not asked for.
bool may_split(const problem::Product& product);

/// `wanted`, or fewer if some splits would have no k step.
int usable_splits(const problem::Product& product, int wanted);

/// The split of K that fills the GPU best. `room` is how many times the GPU could hold all tiles.
Cost fastest_split(const Sizes& sizes, int operand_bytes, double room,
                   const std::function<double(const Sizes&)>& one_launch);

}  // namespace gemmsmith::cuda
