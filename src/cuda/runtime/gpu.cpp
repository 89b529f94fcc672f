#include "cuda/runtime/gpu.hpp"

#include <atomic>
#include <map>
#include <mutex>
#include <vector>

#include "core/environment.hpp"
#include "core/fail.hpp"
#include "core/mutex.hpp"
#include "cuda/runtime/verdicts.hpp"

namespace gemmsmith::cuda {
namespace {

std::atomic<int> emulations = 0;

void set_target(Gpu& gpu, std::string_view emulated) {
  gpu.target = gpu.hardware;
  gpu.emulation_failure.clear();
  try {
    if (!emulated.empty() && gpu.hardware.supported()) gpu.target = emulated_target(emulated, gpu.hardware);
    gpu.target.proven = read_verdict(gpu);
  } catch (const InvalidArgument& error) {
    gpu.emulation_failure = fmt::format("GEMMSMITH_EMULATE cannot be followed: {}", error.what());
  }
}

Gpu query(int index) {
  const Driver& api = driver();
  Gpu gpu;
  check(api.cuDeviceGet(&gpu.handle, index), "looking for a GPU");
  const auto attribute = [&](int which) {
    int value = 0;
    check(api.cuDeviceGetAttribute(&value, which, gpu.handle), "reading a GPU's properties");
    return value;
  };
  char name[256] = {};
  check(api.cuDeviceGetName(name, sizeof name, gpu.handle), "reading a GPU's name");
  gpu.name = name;
  gpu.hardware = {.capability = 10 * attribute(constant::capability_major) + attribute(constant::capability_minor),
                  .sms = attribute(constant::sm_count),
                  .shared_bytes = attribute(constant::block_shared_bytes)};
  set_target(gpu, environment("GEMMSMITH_EMULATE").value_or(""));
  return gpu;
}

std::vector<Gpu>& gpus() {
  static auto& all = *[] {
    int count = 0;
    check(driver().cuDeviceGetCount(&count), "counting the GPUs");
    std::vector<Gpu> found;
    found.reserve(count);
    for (int index = 0; index < count; ++index) found.push_back(query(index));
    return new std::vector(std::move(found));
  }();
  return all;
}

Handle primary_context(int handle) {
  static Mutex mutex;
  static auto& retained = *new std::map<int, Handle>;
  const std::lock_guard lock(mutex);
  Handle& context = retained[handle];
  if (context == nullptr) check(driver().cuDevicePrimaryCtxRetain(&context, handle), "opening its context");
  return context;
}

}  // namespace

int gpu_count() { return static_cast<int>(gpus().size()); }

const Gpu& gpu(int index) {
  if (index < 0 || index >= gpu_count()) fail("the device is cuda:{}, but there are {} GPU(s).", index, gpu_count());
  return gpus()[index];
}

const Target& supported_target(int index) {
  const Gpu& found = gpu(index);
  if (!found.target.supported()) {
    fail("the tensors are on cuda:{} ({}, {}), but {}. Move them to a newer GPU or to the CPU.", index, found.name,
         found.target.name(), supported_gpus);
  }
  if (!found.emulation_failure.empty()) fail("on cuda:{} ({}), {}", index, found.name, found.emulation_failure);
  return found.target;
}

std::optional<int> first_supported_gpu() {
  if (!try_driver().failure.empty()) return std::nullopt;
  for (int index = 0; index < gpu_count(); ++index) {
    if (gpu(index).target.supported()) return index;
  }
  return std::nullopt;
}

void synchronize(int index) {
  const CurrentGpu current(index);
  check(driver().cuCtxSynchronize(), "finishing its work");
}

void emulate(std::string_view architecture) {
  if (!architecture.empty()) typical_target(architecture);  // A bad name is refused even where there is no GPU.
  ++emulations;
  if (!try_driver().failure.empty()) return;
  for (Gpu& each : gpus()) set_target(each, architecture);
}

int emulation_count() { return emulations.load(std::memory_order_relaxed); }

CurrentGpu::CurrentGpu(int index) {
  const int wanted = gpu(index).handle;
  int current = -1;
  // Asking a thread with no context for its GPU is an error, which compute-sanitizer would report.
  Handle context = nullptr;
  driver().cuCtxGetCurrent(&context);
  if (context != nullptr && driver().cuCtxGetDevice(&current) == 0 && current == wanted) return;
  check(driver().cuCtxPushCurrent_v2(primary_context(wanted)), "making its context current");
  pushed_ = true;
}

CurrentGpu::~CurrentGpu() {
  Handle popped = nullptr;
  if (pushed_) try_driver().cuCtxPopCurrent_v2(&popped);
}

}  // namespace gemmsmith::cuda
