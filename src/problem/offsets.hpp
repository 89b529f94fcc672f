#pragma once

#include <cstdint>
#include <span>

#include "problem/product.hpp"

namespace gemmsmith::problem {

/// The most products of two int8 whose sum always fits in int32.
constexpr std::int64_t exact_int8_depth = 131'071;

/// Refuses offsets that do not start at 0, that decrease, or that pass the extent. The caller adds the call's name.
void check_offsets(const Groups& groups, std::span<const std::int64_t> values);

/// Refuses a group of k that is too long for the sums of two int8 operands. `offsets` have passed `check_offsets`.
void check_group_depths(const Product& product, std::span<const std::int64_t> offsets);

}  // namespace gemmsmith::problem
