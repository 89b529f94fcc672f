#pragma once

#include <memory>

#include "gemmsmith/plan.hpp"
#include "problem/executable.hpp"

namespace gemmsmith::cpu {

std::unique_ptr<problem::Executable> prepare(const problem::Quantization& quantization);
Explanation explain(const problem::Quantization& quantization);

}  // namespace gemmsmith::cpu
