#pragma once

#include <vector>

#include "cuda/plan/cost_model.hpp"

namespace gemmsmith::cuda {

constexpr int menu_size = 12;

/// The kernels to choose among for `product` at any M, so that a model compiles only a few per layer. M is the
/// product's rows, or its columns if it has been `transposed`.
std::vector<Fitted> make_menu(const problem::Product& product, bool transposed, const Target& target);

}  // namespace gemmsmith::cuda
