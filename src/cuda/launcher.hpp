#pragma once

// Kernels that have no epilogue, and take one struct of parameters.

#include <cstdint>
#include <string>
#include <string_view>

#include "cuda/runtime/gpu.hpp"
#include "cuda/runtime/kernel.hpp"

namespace gemmsmith::cuda {

/// The source of `name`, which runs the function `<kernel>_kernel` of `<kernel>.cuh` with a `Config` of `members`.
/// Registers are to suffice for `resident` blocks on an SM.
KernelSource plain_source(std::string_view kernel, const std::string& name, std::string_view members,
                          std::string_view parameters, int threads, int resident = 1);

class Launcher {
 public:
  Launcher(const KernelSource& source, int threads, int device)
      : device_(device), kernel_(source, {.threads = threads}, device) {}

  void launch(std::int64_t blocks, void* parameters, Stream stream) const {
    const CurrentGpu current(device_);
    kernel_.launch(kernel_.loaded_in(Context::of(stream)), static_cast<unsigned>(blocks), &parameters, stream);
  }

 private:
  int device_;
  Launchable kernel_;
};

}  // namespace gemmsmith::cuda
