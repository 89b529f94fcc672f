#pragma once

// MXFP8, MXFP4 and NVFP4 on tensor cores that apply the scales of both operands themselves.

#include <optional>
#include <vector>

#include "cuda/plan/common/step.hpp"

namespace gemmsmith::cuda {

/// The instruction that takes both operands as they are, if there is one.
std::optional<device::MmaKind> scaled_kind_of(const problem::Product& product);

/// Sets the product's `scaled_kind`, which it must be able to have, and copies the scales that a kernel cannot load.
std::vector<Step> leave_scales_to_tensor_cores(problem::Product& product, const Target& target);

/// The words of four scales that a row of either operand has in one k step.
inline int scale_words(const problem::Product& product) {
  return product.scaled_kind ? static_cast<int>(device::scales_per_slice(*product.scaled_kind)) : 0;
}

}  // namespace gemmsmith::cuda
