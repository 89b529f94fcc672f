#pragma once

#include <memory>

#include "gemmsmith/work.hpp"
#include "work/planned.hpp"

namespace gemmsmith::recipes {

/// Applies a recipe to stand-ins for the arguments and outputs.
std::shared_ptr<const work::Planned> plan(const Recipe& recipe, const Bundle& arguments, const Tensors& outputs);

}  // namespace gemmsmith::recipes
