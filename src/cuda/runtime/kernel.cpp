#include "cuda/runtime/kernel.hpp"

#include <atomic>
#include <memory>
#include <tuple>
#include <unordered_map>
#include <utility>

#include "core/environment.hpp"
#include "core/fail.hpp"
#include "cuda/runtime/disk_cache.hpp"
#include "cuda/runtime/gpu.hpp"

namespace gemmsmith::cuda {
namespace {

/// Set once the process fills a cache for others, from which nothing that it has stored may go missing.
std::atomic<bool> keeps_all = false;

Architecture architecture_of(const Target& target) {
  if (target.emulated_on == 0) return {target.capability};
  return {target.emulated_on, !target.is_known()};
}

std::vector<std::string> compiler_options(const Target& target) {
  // Contraction is off so that only the simplifier places FMAs, and results do not depend on the config.
  std::vector<std::string> options = {fmt::format("-DGEMMSMITH_ARCH={}", target.level()), "--std=c++20", "--fmad=false",
                                      "--ptxas-options=-v", "-default-device"};
  if (checks_are_on()) options.emplace_back("-DGEMMSMITH_CHECK");
  return options;
}

int resident_clusters(Handle function, const LaunchShape& shape, const Target& target) {
  int count = 0;
  if (!target.has_wgmma() && shape.cluster == 1) {
    check(driver().cuOccupancyMaxActiveBlocksPerMultiprocessor(&count, function, shape.threads, shape.shared_bytes),
          "sizing a kernel's grid");
    return count * target.sms;
  }
  const auto cluster = static_cast<unsigned>(shape.cluster);
  LaunchAttribute attribute{constant::cluster_dimension, {cluster, 1, 1}};
  const LaunchConfig config{.grid = {cluster, 1, 1},
                            .block = {static_cast<unsigned>(shape.threads), 1, 1},
                            .shared_bytes = static_cast<unsigned>(shape.shared_bytes),
                            .attributes = &attribute,
                            .attribute_count = 1};
  check(driver().cuOccupancyMaxActiveClusters(&count, function, &config), "sizing a kernel's grid");
  return count;
}

/// The driver refuses this too, but not where it emulates a smaller GPU.
void require_room(const std::string& name, Handle function, const LaunchShape& shape, const Target& target) {
  int bytes = 0;
  check(driver().cuFuncGetAttribute(&bytes, constant::static_shared_bytes, function), "measuring a kernel");
  if (bytes + shape.shared_bytes <= target.shared_bytes) return;
  fail<Error>("the kernel {} needs {} bytes of shared memory, but a block of {} has {}. Choose a smaller 'config'.",
              name, bytes + shape.shared_bytes, target.name(), target.shared_bytes);
}

/// What this process's NVRTC made, or else what any other did that the driver can load.
std::optional<Cubin> find_loadable(const DiskCache& disk, const Compilation& compilation) {
  const Nvrtc& compiler = nvrtc();
  const int driver_version = installed_driver_version();
  const bool is_usable =
      compiler.failure.empty() && (driver_version == 0 || compiler.numbers.first <= driver_version / 1000);
  if (is_usable) return disk.find(compilation, compiler.version);
  if (auto cubin = disk.find(compilation, "", driver_version)) return cubin;
  return compiler.failure.empty() ? disk.find(compilation, compiler.version) : std::nullopt;
}

void require_loadable(const Cubin& cubin) {
  const int version = driver().version;
  if (cubin.loads_on(version)) return;
  fail<Error>(
      "the driver is for CUDA {}.{}, and cannot load what NVRTC {} compiles for this GPU. Use an NVRTC that is no "
      "newer than the driver. {}",
      version / 1000, version % 1000 / 10, cubin.compiler, nvrtc_remedy);
}

}  // namespace

bool checks_are_on() {
  static const bool on = environment("GEMMSMITH_CHECK").value_or("0") != "0";
  return on;
}

Kernel::Kernel(const KernelSource& source, const Target& target)
    : name_(source.name),
      compilation_{source.text, device_headers(source.is_modelled), architecture_of(target), compiler_options(target)} {
}

Kernel& Kernel::get(const KernelSource& source, const Target& target) {
  static Mutex mutex;
  static auto& kernels = *new std::map<std::pair<Architecture, int>, std::unordered_map<std::string, Kernel>>;
  const std::lock_guard lock(mutex);
  return kernels[{architecture_of(target), target.level()}].try_emplace(source.text, source, target).first->second;
}

const Cubin* Kernel::cubin(bool required) {
  const std::lock_guard lock(mutex_);
  if (cubin_) return &*cubin_;
  const std::optional<DiskCache> disk = DiskCache::standard();
  if (disk) cubin_ = find_loadable(*disk, compilation_);
  if (!cubin_ && (nvrtc().failure.empty() || required)) {
    const std::uintmax_t limit = DiskCache::standard_limit();
    cubin_ = compile(compilation_);
    if (disk) disk->store(compilation_, *cubin_);
    if (disk && !keeps_all) disk->shrink_to(limit);
  }
  return cubin_ ? &*cubin_ : nullptr;
}

const Cubin& Kernel::stored() {
  keeps_all = true;
  const Cubin& compiled = *cubin(true);
  const std::lock_guard lock(mutex_);
  if (is_stored_) return compiled;
  const std::optional<DiskCache> disk = DiskCache::standard();
  if (!disk) fail<Error>("there is no folder for the cache. Set GEMMSMITH_CACHE_DIR.");
  if (const auto open = disk->open_folder()) {
    fail<Error>(
        "every user may write {}, so no kernel would be loaded from it. Set GEMMSMITH_CACHE_DIR to a folder of "
        "your own.",
        open->string());
  }
  if (!disk->find(compilation_, compiled.compiler)) disk->store(compilation_, compiled);
  if (!disk->find(compilation_, compiled.compiler)) {
    fail<Error>(
        "a kernel could not be stored in {}. Set GEMMSMITH_CACHE_DIR to a folder that can be written, with room.",
        disk->folder().string());
  }
  is_stored_ = true;
  return compiled;
}

LoadedKernel Kernel::load(const Context& context, const Target& target, const LaunchShape& shape) {
  const Cubin* compiled = cubin(true);
  const std::lock_guard lock(mutex_);
  Loads& loads = loaded_[&context];
  const auto found = loads.find(shape.shared_bytes);
  if (found != loads.end() && shape.shared_bytes <= target.shared_bytes) return found->second;
  const Driver& api = driver();
  const CurrentContext current(context);
  const RelaxedCapture relaxed;
  // The driver does not recover a module whose code it once failed to load, as on a full GPU.
  std::unique_ptr<void, int (*)(Handle)> unless_loaded(nullptr, api.cuModuleUnload);
  Handle function = loads.empty() ? nullptr : loads.begin()->second.function;
  if (loads.empty()) {
    require_loadable(*compiled);
    Handle module = nullptr;
    check(api.cuModuleLoadData(&module, compiled->image.data()), "loading a kernel");
    unless_loaded.reset(module);
    check(api.cuModuleGetFunction(&function, module, name_.c_str()), "loading a kernel");
  }
  require_room(name_, function, shape, target);
  // The limit only rises, since launches that ask for more may still be planned.
  if (loads.empty() || shape.shared_bytes > loads.rbegin()->first) {
    check(api.cuFuncSetAttribute(function, constant::max_dynamic_shared_bytes, shape.shared_bytes),
          "reserving a kernel's shared memory");
  }
  const LoadedKernel loaded{function, resident_clusters(function, shape, target)};
  std::ignore = unless_loaded.release();
  return loads[shape.shared_bytes] = loaded;
}

Launchable::Launchable(const KernelSource& source, const LaunchShape& shape, int device)
    : device_(device), target_(supported_target(device)), kernel_(&Kernel::get(source, target_)), shape_(shape) {
  const CurrentGpu current(device);
  first_context_ = &Context::current();
  first_ = kernel_->load(*first_context_, target_, shape_);
}

LoadedKernel Launchable::loaded_in(const Context& context) const {
  return &context == first_context_ ? first_ : kernel_->load(context, target_, shape_);
}

void Launchable::launch(const LoadedKernel& kernel, unsigned blocks, void** parameters, Stream stream) const {
  LaunchAttribute attributes[2];
  unsigned count = 0;
  if (shape_.dependent && target_.has_dependent_launch()) attributes[count++] = {constant::dependent_launch, {1}};
  if (shape_.cluster > 1)
    attributes[count++] = {constant::cluster_dimension, {static_cast<unsigned>(shape_.cluster), 1, 1}};
  const LaunchConfig config{.grid = {blocks, 1, 1},
                            .block = {static_cast<unsigned>(shape_.threads), 1, 1},
                            .shared_bytes = static_cast<unsigned>(shape_.shared_bytes),
                            .stream = stream,
                            .attributes = attributes,
                            .attribute_count = count};
  check(driver().cuLaunchKernelEx(&config, kernel.function, parameters, nullptr), "launching a kernel");
}

void Launchable::run(std::int64_t blocks, void* parameters, Stream stream) const {
  const CurrentGpu current(device_);
  launch(loaded_in(Context::of(stream)), static_cast<unsigned>(blocks), &parameters, stream);
}

bool is_degraded(const Cubin& cubin) {
  const bool reports_spills = cubin.log.find("spill stores") != std::string::npos;
  return cubin.log.find("(C75") != std::string::npos ||
         (reports_spills && cubin.log.find(" 0 bytes spill stores") == std::string::npos);
}

Explanation::Step explain_kernel(std::string purpose, std::string config, const KernelSource& source,
                                 const Target& target) {
  const Cubin* cubin = Kernel::get(source, target).cubin(false);
  return {std::move(purpose), std::move(config), source.name, source.text, cubin != nullptr ? cubin->log : ""};
}

}  // namespace gemmsmith::cuda
