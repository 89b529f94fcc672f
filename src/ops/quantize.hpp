#pragma once

// `quantize` with fitted scales, as a step of a call that has options.

#include <cstddef>
#include <span>

#include "gemmsmith/problem.hpp"

namespace gemmsmith::ops {

void quantize_within(const TensorView& x, const Quantized& out, const Options& options, std::span<std::byte> workspace,
                     Stream stream);
std::size_t quantize_workspace_within(const TensorView& x, const Quantized& out, const Options& options);

}  // namespace gemmsmith::ops
