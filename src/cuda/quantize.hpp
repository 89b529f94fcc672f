#pragma once

#include <memory>
#include <string_view>

#include "cuda/plan/common/target.hpp"
#include "gemmsmith/plan.hpp"
#include "problem/executable.hpp"

namespace gemmsmith::cuda {

/// Compiles and loads the kernels for a quantization on a GPU. Its workspace includes what was already taken.
std::unique_ptr<problem::Executable> prepare(const problem::Quantization& quantization, const Options& options,
                                             int device);

Explanation explain(const problem::Quantization& quantization, const Options& options, const Target& target);

}  // namespace gemmsmith::cuda
