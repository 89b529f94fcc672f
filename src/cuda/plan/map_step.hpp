#pragma once

#include <vector>

#include "cuda/plan/step.hpp"
#include "cuda/plan/target.hpp"

namespace gemmsmith::cuda {

/// Runs `product`'s epilogue without looking at its operands: on zeros, on its row sum, or on the `partials` of each
/// lane.
Step map_step(problem::Product product, const Target& target, const std::vector<problem::Matrix>& partials = {});

/// The tensors of `product`'s ports, for threads that each take `run` adjacent base columns.
std::vector<KernelTensor> run_tensors(const problem::Product& product, int run);

}  // namespace gemmsmith::cuda
