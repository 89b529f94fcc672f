#pragma once

#include <functional>

#include "cuda/plan/planner.hpp"

namespace gemmsmith::cuda {

/// The steps that multiply with the `hopper` kernel, once A has been converted. The last of them runs the epilogue.
Steps plan_hopper(problem::Product& product, const Config& asked, const Target& target,
                  const std::function<bool(const Step&)>& spills);

/// Exchanges rows and columns if that writes the outputs in order, and says whether it did.
bool orient(problem::Product& product);

[[noreturn]] void refuse_config(const Config& config, std::string_view misfit);

}  // namespace gemmsmith::cuda
