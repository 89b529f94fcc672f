#pragma once

#include <map>
#include <mutex>
#include <optional>
#include <string>

#include "core/mutex.hpp"
#include "cuda/codegen/source.hpp"
#include "cuda/plan/common/target.hpp"
#include "cuda/runtime/context.hpp"
#include "cuda/runtime/nvrtc.hpp"
#include "gemmsmith/plan.hpp"

namespace gemmsmith::cuda {

/// A kernel in one context.
struct LoadedKernel {
  Handle function = nullptr;
  /// How many of its clusters that context runs at once.
  int resident_clusters = 0;
};

/// Whether GEMMSMITH_CHECK is set.
bool checks_are_on();

/// One kernel of the process. It is compiled once, loaded once in each context, and never unloaded: CUDA graphs may
/// hold it.
class Kernel {
 public:
  /// The kernel with this source. Targets that have it compiled alike share it.
  static Kernel& get(const KernelSource& source, const Target& target);

  /// From the disk cache or else NVRTC. Null if it is not cached and there is no NVRTC, unless it is `required`.
  const Cubin* cubin(bool required);
  /// The same, but it is an error if the disk cache does not hold it afterwards.
  const Cubin& stored();
  /// Refuses a shape that the target has no room for. A load that fails leaves nothing behind, and may be tried again.
  LoadedKernel load(const Context& context, const Target& target, const LaunchShape& shape);

  Kernel(const KernelSource& source, const Target& target);

 private:
  /// By the bytes of shared memory that a launch asks for.
  using Loads = std::map<int, LoadedKernel>;

  std::string name_;
  Compilation compilation_;
  Mutex mutex_;
  std::optional<Cubin> cubin_;
  bool is_stored_ = false;
  std::map<const Context*, Loads> loaded_;
};

/// A kernel with the shape of its launches, for any context of one GPU.
class Launchable {
 public:
  /// Loads the kernel in the GPU's current context, so that no launch there fails for want of it.
  Launchable(const KernelSource& source, const LaunchShape& shape, int device);

  LoadedKernel loaded_in(const Context& context) const;
  /// The caller makes the GPU current. `kernel` is of the stream's context.
  void launch(const LoadedKernel& kernel, unsigned blocks, void** parameters, Stream stream) const;
  /// Launches a kernel that takes one struct of parameters, in the stream's context.
  void run(std::int64_t blocks, void* parameters, Stream stream) const;

 private:
  int device_;
  Target target_;
  Kernel* kernel_;
  LaunchShape shape_;
  const Context* first_context_;
  LoadedKernel first_;
};

/// Whether ptxas spilled registers or serialised the wgmmas, either of which costs much of a kernel's speed.
bool is_degraded(const Cubin& cubin);

/// It compiles the kernel for its log, if it can.
Explanation::Step explain_kernel(std::string purpose, std::string config, const KernelSource& source,
                                 const Target& target);

}  // namespace gemmsmith::cuda
