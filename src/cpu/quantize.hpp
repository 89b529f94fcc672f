#pragma once

#include <memory>

#include "gemmsmith/plan.hpp"
#include "problem/executable.hpp"

namespace gemmsmith::cpu {

/// The scale that takes `extent` to `limit`.
float fitting_scale(float extent, float limit, const epilogue::Quantizing& rule);

std::unique_ptr<problem::Executable> prepare(const problem::Quantization& quantization);
Explanation explain(const problem::Quantization& quantization);

}  // namespace gemmsmith::cpu
