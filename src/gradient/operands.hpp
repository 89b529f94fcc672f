#pragma once

#include <algorithm>
#include <optional>

#include "gemmsmith/work.hpp"
#include "gradient/multiply.hpp"

namespace gemmsmith::gradient {

inline bool has_any(const Tensors& targets) {
  return std::ranges::any_of(targets, [](const auto& target) { return target.has_value(); });
}

/// From `dz`, the gradient of a product as a batch of matrices, to that of each part of `a` and `b` that has a target.
/// Ragged rows and a ragged K give each other's.
void of_operands(work::Builder& builder, const Arguments& call, const Narrowed& dz, const Tensors& da,
                 const Tensors& db);

}  // namespace gemmsmith::gradient
