#pragma once

// Operands taken apart and put together.

#include <string_view>
#include <vector>

#include "gemmsmith/problem.hpp"

namespace gemmsmith::work {

/// "dense", "quantized" or "sparse".
std::string_view kind_of(const Operand& operand);
/// Whether it is one tensor, with no scales and no positions.
bool is_plain(const Operand& operand);
/// The operand itself, or the parts of a `concat`.
std::vector<Operand> parts_of(const Operand& operand);
/// The axis of a `concat`, counted from the end, or else -1.
int joint_of(const Operand& operand);
/// That of all its parts together.
Dims shape_of(const Operand& operand);
/// The inverse of `parts_of`. Parts of different kinds are refused.
Operand joined(const std::vector<Operand>& parts, int axis);
Operand transposed(const Operand& operand);
/// `count` rows (`axis` -2) or columns (-1) of dense parts, from `first` on. Parts that have none of them are left out.
Operand range_of(const Operand& operand, int axis, std::int64_t first, std::int64_t count);

}  // namespace gemmsmith::work
