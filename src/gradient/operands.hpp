#pragma once

#include <optional>

#include "gemmsmith/work.hpp"
#include "gradient/multiply.hpp"

namespace gemmsmith::gradient {

/// From `dz`, the gradient of a product as a batch of matrices, to that of `a` and of each part of `b` that has a
/// target. Ragged rows and a ragged K give each other's.
void of_operands(work::Builder& builder, const Arguments& call, const Narrowed& dz, std::optional<TensorView> da,
                 Tensors db);

}  // namespace gemmsmith::gradient
