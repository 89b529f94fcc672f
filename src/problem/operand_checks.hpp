#pragma once

// The types that operands may have, and the rules that 8 bits and scales add.

#include <string_view>

#include "problem/shapes.hpp"

namespace gemmsmith::problem {

void check_operands(std::string_view call, const Operand& a, const Operand& b);

/// Checks the operands' scales and zero points, and tells `shapes`, which has its K and any groups, how they are
/// summed.
void check_narrow_operands(const epilogue::Graph& graph, const Arguments& arguments, Shapes& shapes);

}  // namespace gemmsmith::problem
