#pragma once

// The shapes and types of a call's outputs.

#include <vector>

#include "epilogue/lower.hpp"
#include "problem/shapes.hpp"

namespace gemmsmith::problem {

std::vector<epilogue::CallTypes::Input> input_types(const Arguments& arguments);

/// Checks `arguments.outputs` against the inferred shapes.
void check_outputs(const epilogue::Graph& graph, const Arguments& arguments, const Shapes& shapes);

}  // namespace gemmsmith::problem
