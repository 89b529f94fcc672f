#pragma once

// Offsets lie on the GPU, and no call waits for it. So a kernel checks them, and a later call raises what it found.

#include <memory>
#include <string_view>

#include "cuda/codegen/source.hpp"
#include "gemmsmith/plan.hpp"
#include "problem/executable.hpp"
#include "problem/offsets.hpp"

namespace gemmsmith::cuda {

KernelSource check_offsets_source();

std::unique_ptr<problem::Executable> prepare(const problem::OffsetsCheck& check, int device);

/// Throws, once, if a kernel on `device` has met bad offsets. Every call starts with this, before it writes anything.
void raise_reported(std::string_view call, Device device);

}  // namespace gemmsmith::cuda
