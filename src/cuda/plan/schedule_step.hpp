#pragma once

#include <optional>

#include "cuda/plan/step.hpp"
#include "cuda/plan/target.hpp"

namespace gemmsmith::cuda {

/// If K is ragged: gives `multiply` a list of its groups in `owner`'s workspace, and returns the step that fills it.
std::optional<Step> schedule_step(Step& multiply, problem::Product& owner, const Target& target);

}  // namespace gemmsmith::cuda
