#pragma once

#include <span>
#include <vector>

#include "cuda/plan/common/target.hpp"
#include "problem/product.hpp"

namespace gemmsmith::cuda {

/// Starts to compile the kernels of a product, or of several side by side.
void compile_in_background(std::vector<problem::Product> products, const Options& options, const Target& target);

/// Starts to compile, in the background, the kernels that a product, or several side by side, would take with other
/// numbers of tokens. It only fills the caches, so no plan depends on how far it has come.
void compile_ahead(std::span<const problem::Product> products, const Options& options, const Target& target);

}  // namespace gemmsmith::cuda
