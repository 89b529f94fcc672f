#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "cuda/device/offsets/rules.hpp"
#include "problem/product.hpp"

namespace gemmsmith::problem {

/// The most products of two int8 whose sum always fits in int32.
constexpr std::int64_t exact_int8_depth = 131'071;

/// The first step of a ragged call: it checks the caller's offsets, and copies them for all its other steps.
struct OffsetsCheck {
  Matrix given;
  device::OffsetRules rules;
  /// Where the copy lies in the workspace, as int32.
  std::int64_t copy = 0;

  std::int64_t workspace_bytes() const { return copy + 4 * given.rows; }
};

/// `has_int32_sums` says that the operands are int8.
device::OffsetRules rules_for(const Groups& groups, bool has_int32_sums);

/// Names the rule that it breaks, and a remedy.
std::string describe(const device::BadOffset& bad);

/// Refuses the first offset that breaks a rule. The caller adds the call's name.
void check_offsets(const device::OffsetRules& rules, std::span<const std::int64_t> values);

}  // namespace gemmsmith::problem
