#pragma once

#include <cstdint>
#include <span>

#include "problem/product.hpp"

namespace gemmsmith::problem {

/// Refuses offsets that do not start at 0, that decrease, or that pass the extent. The caller adds the call's name.
void check_offsets(const Groups& groups, std::span<const std::int64_t> values);

}  // namespace gemmsmith::problem
