#pragma once

// The rules for a ragged product's offsets, which the CPU and the `check_offsets` kernel both apply.

#include "cuda/device/common/parameters.hpp"

namespace gemmsmith::device {

/// One offset that breaks a rule. A GPU writes it to the host's memory in one store.
struct alignas(16) BadOffset {
  enum class Rule : u8 { none, starts_at_zero, never_falls, stays_inside, keeps_groups_short };

  i64 value = 0;
  /// The extent for `stays_inside`, and otherwise the offset before it.
  u32 bound = 0;
  u16 index = 0;
  Rule rule = Rule::none;
  /// Whether it is one of `k_offsets`.
  bool of_depth = false;
};

struct OffsetRules {
  /// What no offset may exceed, and no group's length.
  u32 extent = 0;
  u32 longest_group = 0;
  bool of_depth = false;

  /// Its rule is `none` if the offset is good. What it says is exact where all earlier offsets are good.
  GEMMSMITH_SHARED BadOffset check(u32 index, i64 previous, i64 value) const {
    using Rule = BadOffset::Rule;
    const Rule rule = index == 0                         ? (value != 0 ? Rule::starts_at_zero : Rule::none)
                      : value < previous || previous < 0 ? Rule::never_falls
                      : value > extent                   ? Rule::stays_inside
                      : value - previous > longest_group ? Rule::keeps_groups_short
                                                         : Rule::none;
    return {value, rule == Rule::stays_inside ? extent : static_cast<u32>(previous), static_cast<u16>(index), rule,
            of_depth};
  }
};

constexpr int check_offsets_threads = 256;

struct CheckOffsetsParameters {
  /// Its `limit` is how many there are.
  Indices offsets;
  OffsetRules rules;
  /// Gets the offsets, or zeros if any is bad.
  u32* checked = nullptr;
  /// In the host's memory.
  BadOffset* report = nullptr;
};

}  // namespace gemmsmith::device
