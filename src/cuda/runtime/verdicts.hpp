#pragma once

// What `gemmsmith verify` has found. A verdict is a file at `<cache>/verified/<hash>/nvrtc-<version>.forms`, and holds
// for one model of GPU, one driver, one NVRTC and one build of the kernels. Its first line is "gemmsmith verdict 1",
// the next ones name those, and then comes a line for each form that may be a default.

#include <filesystem>
#include <span>

#include "cuda/plan/common/forms.hpp"
#include "cuda/runtime/gpu.hpp"

namespace gemmsmith::cuda {

/// As `Target::proven`. A file that is damaged, or that a stranger could have written, proves nothing.
unsigned read_verdict(const Gpu& gpu);
/// Replaces the verdict, for processes that start later. It throws unless they could read it.
std::filesystem::path write_verdict(const Gpu& gpu, std::span<const Form> proven);

}  // namespace gemmsmith::cuda
