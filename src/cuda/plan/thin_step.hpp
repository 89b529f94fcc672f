#pragma once

#include <string_view>

#include "cuda/plan/step.hpp"
#include "cuda/plan/target.hpp"

namespace gemmsmith::cuda {

/// Why the `thin` kernel cannot run `product` with its operands as they are, or nothing if it can.
std::string_view thin_misfit(const problem::Product& product);

/// Whether it is worth considering.
bool has_few_rows(const problem::Product& product);

/// About how long it takes, on the same scale as `CostModel`.
double thin_microseconds(const problem::Product& product, const Target& target);

Step thin_step(const Config& config, const problem::Product& product, const Target& target);

}  // namespace gemmsmith::cuda
