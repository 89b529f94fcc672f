#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "cuda/plan/common/target.hpp"
#include "cuda/runtime/driver.hpp"

namespace gemmsmith::cuda {

struct Gpu {
  int handle = 0;
  std::string name;
  Target hardware;
  /// What plans are made for: the hardware, or the architecture that it emulates.
  Target target;
  /// Why it cannot emulate the architecture that it was asked to, or empty.
  std::string emulation_failure;
};

int gpu_count();
/// Refuses an index that names no GPU.
const Gpu& gpu(int index);
/// Refuses a GPU for which there are no kernels, or that cannot do as GEMMSMITH_EMULATE asks.
const Target& supported_target(int index);
/// None if there is no driver either.
std::optional<int> first_supported_gpu();
void synchronize(int index);

/// Has every GPU emulate an architecture, or none for "". No other thread may be using one.
void emulate(std::string_view architecture);
/// How often that was called. A plan that was made at another count is for another target.
int emulation_count();

/// Makes a GPU current on this thread for a while. A context of that GPU that is already current is used as it is;
/// otherwise the primary one is, which CUDA's runtime and so every framework use.
class CurrentGpu {
 public:
  explicit CurrentGpu(int index);
  CurrentGpu(const CurrentGpu&) = delete;
  CurrentGpu& operator=(const CurrentGpu&) = delete;
  ~CurrentGpu();

 private:
  bool pushed_ = false;
};

/// Lets this thread load kernels for a while, even if some stream is being captured into a CUDA graph.
class RelaxedCapture {
 public:
  RelaxedCapture() { driver().cuThreadExchangeStreamCaptureMode(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;
  ~RelaxedCapture() { try_driver().cuThreadExchangeStreamCaptureMode(&mode_); }

 private:
  int mode_ = constant::capture_relaxed;
};

}  // namespace gemmsmith::cuda
