#include "cuda/runtime/kernel.hpp"

#include <fmt/format.h>

#include <unordered_map>

#include "cuda/runtime/checks.hpp"
#include "cuda/runtime/disk_cache.hpp"
#include "cuda/runtime/gpu.hpp"

namespace gemmsmith::cuda {
namespace {

std::vector<std::string> compiler_options(const Target& target) {
  // Contraction is off so that only the simplifier places FMAs, and results do not depend on the config.
  std::vector<std::string> options = {fmt::format("--gpu-architecture={}a", target.name()), "--std=c++20",
                                      "--fmad=false", "--ptxas-options=-v", "-default-device"};
  if (checks_are_on()) options.emplace_back("-DGEMMSMITH_CHECK");
  return options;
}

int resident_clusters(Handle function, const LaunchShape& shape) {
  const auto cluster = static_cast<unsigned>(shape.cluster);
  LaunchAttribute attribute{constant::cluster_dimension, {cluster, 1, 1}};
  const LaunchConfig config{.grid = {cluster, 1, 1},
                            .block = {static_cast<unsigned>(shape.threads), 1, 1},
                            .shared_bytes = static_cast<unsigned>(shape.shared_bytes),
                            .attributes = &attribute,
                            .attribute_count = 1};
  int count = 0;
  check(driver().cuOccupancyMaxActiveClusters(&count, function, &config), "sizing a kernel's grid");
  return count;
}

}  // namespace

Kernel& Kernel::get(const KernelSource& source, const Target& target) {
  static Mutex mutex;
  static auto& kernels = *new std::map<int, std::unordered_map<std::string, Kernel>>;
  const std::lock_guard lock(mutex);
  auto& known = kernels[target.capability];
  if (const auto found = known.find(source.text); found != known.end()) return found->second;
  return known
      .try_emplace(source.text, source.name, Compilation{source.text, device_headers(), compiler_options(target)})
      .first->second;
}

const Cubin* Kernel::cubin(bool required) {
  const std::lock_guard lock(mutex_);
  if (cubin_) return &*cubin_;
  const Nvrtc& compiler = nvrtc();
  const bool can_compile = compiler.failure.empty();
  const std::optional<DiskCache> disk = DiskCache::standard();
  if (disk) cubin_ = disk->find(compilation_, can_compile ? compiler.version : "");
  if (!cubin_ && (can_compile || required)) {
    cubin_ = compile(compilation_);
    if (disk) disk->store(compilation_, compiler.version, *cubin_);
  }
  return cubin_ ? &*cubin_ : nullptr;
}

LoadedKernel Kernel::load(int device, const LaunchShape& shape) {
  const Cubin* compiled = cubin(true);
  const std::lock_guard lock(mutex_);
  if (const auto found = loaded_.find(device); found != loaded_.end()) return found->second;
  const Driver& api = driver();
  const RelaxedCapture relaxed;
  if (handle_ == nullptr) {
    Handle library = nullptr;
    check(api.cuLibraryLoadData(&library, compiled->image.data(), nullptr, nullptr, 0, nullptr, nullptr, 0),
          "loading a kernel");
    check(api.cuLibraryGetKernel(&handle_, library, name_.c_str()), "finding a kernel");
  }
  check(api.cuKernelSetAttribute(constant::max_dynamic_shared_bytes, shape.shared_bytes, handle_, gpu(device).handle),
        "reserving a kernel's shared memory");
  Handle function = nullptr;
  check(api.cuKernelGetFunction(&function, handle_), "loading a kernel");
  return loaded_[device] = {handle_, resident_clusters(function, shape)};
}

void launch_kernel(Handle kernel, const LaunchShape& shape, unsigned blocks, void** parameters, Stream stream) {
  LaunchAttribute attributes[] = {{constant::dependent_launch, {shape.dependent ? 1U : 0U}},
                                  {constant::cluster_dimension, {static_cast<unsigned>(shape.cluster), 1, 1}}};
  const LaunchConfig config{.grid = {blocks, 1, 1},
                            .block = {static_cast<unsigned>(shape.threads), 1, 1},
                            .shared_bytes = static_cast<unsigned>(shape.shared_bytes),
                            .stream = stream,
                            .attributes = attributes,
                            .attribute_count = shape.cluster > 1 ? 2U : 1U};
  check(driver().cuLaunchKernelEx(&config, kernel, parameters, nullptr), "launching a kernel");
}

bool is_degraded(const Cubin& cubin) {
  const bool reports_spills = cubin.log.find("spill stores") != std::string::npos;
  return cubin.log.find("(C75") != std::string::npos ||
         (reports_spills && cubin.log.find(" 0 bytes spill stores") == std::string::npos);
}

}  // namespace gemmsmith::cuda
