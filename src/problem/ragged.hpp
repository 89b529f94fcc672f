#pragma once

// The rules that offsets, a gather and inputs per group add to a call.

#include <cstdint>
#include <string_view>

#include "gemmsmith/problem.hpp"
#include "problem/shapes.hpp"

namespace gemmsmith::problem {

constexpr std::int64_t max_groups = 32'768;

/// Checks the offsets and the gather against the operands, and gives `shapes` its ragged axis and its groups.
void check_ragged(std::string_view call, const Arguments& arguments, Shapes& shapes);

/// Checks the first axis of an input that is per group.
void check_per_group(std::string_view call, std::string_view name, const TensorView& tensor, const Shapes& shapes);

/// Checks that an input which is read at a ragged product's positions adds no batch axes to it.
void check_ragged_input(std::string_view call, std::string_view name, const Input& input, const Shapes& shapes);

/// The input's tensor, such that it broadcasts by NumPy's rules against `rank` axes of which the first is the group.
TensorView broadcastable(const Input& input, int rank);

}  // namespace gemmsmith::problem
