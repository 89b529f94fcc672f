#pragma once

#include "cuda/plan/common/target.hpp"
#include "problem/product.hpp"

namespace gemmsmith::cuda {

/// Starts to compile, in the background, the kernels that `product` would take with other numbers of tokens. It only
/// fills the caches, so no plan depends on how far it has come.
void compile_ahead(const problem::Product& product, const Options& options, const Target& target);

}  // namespace gemmsmith::cuda
