#pragma once

#include <memory>
#include <string_view>

#include "gemmsmith/plan.hpp"
#include "problem/executable.hpp"

namespace gemmsmith::cuda {

/// Compiles and loads the kernels for a quantization on a GPU. Its workspace includes what was already taken.
std::unique_ptr<problem::Executable> prepare(const problem::Quantization& quantization, const Options& options,
                                             int device);

Explanation explain(const problem::Quantization& quantization, const Options& options, int device);
/// The same for a typical GPU of an architecture, such as "sm_90".
Explanation explain(const problem::Quantization& quantization, const Options& options, std::string_view architecture);

}  // namespace gemmsmith::cuda
