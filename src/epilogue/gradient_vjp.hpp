#pragma once

#include <span>
#include <vector>

#include "gemmsmith/epilogue.hpp"

namespace gemmsmith::epilogue {

/// The text form's `vjp`: the cotangents of `primals`, the very values from which `outputs` were built. Each is taken
/// with the other primals held fixed.
std::vector<Value> vjp_of_values(std::span<const Value> outputs, std::span<const Value> primals,
                                 std::span<const Value> cotangents);

}  // namespace gemmsmith::epilogue
