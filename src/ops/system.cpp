#include "gemmsmith/system.hpp"

#include <algorithm>
#include <chrono>

#include "core/cache_files.hpp"
#include "core/fail.hpp"
#include "core/shared_library.hpp"
#include "cpu/backend.hpp"
#include "cpu/thread_pool.hpp"
#include "cuda/offsets.hpp"
#include "cuda/plan/families.hpp"
#include "cuda/runtime/background.hpp"
#include "cuda/runtime/diagnose.hpp"
#include "cuda/runtime/gpu.hpp"
#include "cuda/runtime/timing.hpp"
#include "cuda/runtime/verdicts.hpp"

namespace gemmsmith {
namespace {

/// Seconds per call, for at least three calls after a first, and as many as fit in half a second.
std::vector<double> time_on_cpu(const std::function<void(int, Stream)>& call, int min_calls) {
  using Clock = std::chrono::steady_clock;
  call(0, nullptr);
  std::vector<double> times;
  const Clock::time_point deadline = Clock::now() + std::chrono::milliseconds(500);
  for (int count = 1; count <= std::max(min_calls, 3) || (count <= 1000 && Clock::now() < deadline); ++count) {
    const Clock::time_point start = Clock::now();
    call(count, nullptr);
    times.push_back(std::chrono::duration<double>(Clock::now() - start).count());
  }
  return times;
}

}  // namespace

std::string_view version() { return GEMMSMITH_VERSION; }

Device default_device() {
  const std::optional<int> gpu = cuda::first_supported_gpu();
  return gpu ? Device::cuda(*gpu) : Device::cpu();
}

void detail::emulate(std::string_view architecture) { cuda::emulate(architecture); }

std::vector<detail::UnprovenForm> detail::unproven_forms(int gpu) {
  const cuda::Target& target = cuda::supported_target(gpu);
  const cuda::Family& family = target.has_tcgen05() ? cuda::blackwell_family : cuda::block_scaled_family;
  std::vector<UnprovenForm> forms;
  for (const cuda::Form form : cuda::forms_of(target))
    forms.push_back({std::string(name_of(form)), std::string(family.name), is_proven(form, target)});
  return forms;
}

std::filesystem::path detail::record_verified(int gpu, const std::vector<std::string>& forms) {
  std::vector<cuda::Form> proven = cuda::forms_of(cuda::supported_target(gpu));
  std::erase_if(proven, [&](cuda::Form form) { return std::ranges::count(forms, name_of(form)) == 0; });
  return cuda::write_verdict(cuda::gpu(gpu), proven);
}

std::optional<std::filesystem::path> detail::cache_folder() { return cache_root(); }

std::optional<std::string> detail::read_cached_code(const std::filesystem::path& file) {
  const std::optional<std::filesystem::path> root = cache_root();
  return root ? read_code(*root, file) : std::nullopt;
}

void detail::cache_code(const std::filesystem::path& file, std::string_view bytes) {
  const std::optional<std::filesystem::path> root = cache_root();
  if (root && !open_to_all(*root, file.parent_path())) write_whole(file, bytes, file.parent_path());
}

void synchronize(Device device) {
  if (device.kind == Device::Kind::cuda) cuda::synchronize(device.index);
  cuda::raise_reported("synchronize", device);
}

double measure(Device device, const std::function<void(int, Stream)>& call, int min_calls) {
  if (min_calls < 1) fail("measure: 'min_calls' is {}, but it must be at least 1.", min_calls);
  std::vector<double> times = device.kind == Device::Kind::cpu ? time_on_cpu(call, min_calls)
                                                               : cuda::time_replays(device.index, call, min_calls);
  std::ranges::sort(times);
  return times[times.size() / 2];
}

int get_num_threads() { return cpu::thread_count(); }

void set_num_threads(int count) {
  if (count < 1) fail("set_num_threads: 'count' is {}, but it must be at least 1.", count);
  cpu::set_thread_count(count);
}

InterruptCheck::InterruptCheck(void (*check)()) : outer_(cpu::exchange_interrupt_check(check)) {}

InterruptCheck::~InterruptCheck() { cpu::exchange_interrupt_check(outer_); }

void add_library_path(const std::filesystem::path& folder) { add_library_folder(folder); }

void stop_compiling_ahead() { cuda::stop_background(); }

std::vector<Finding> diagnose() {
  std::vector<Finding> findings = cpu::diagnose();
  const std::vector<Finding> gpu = cuda::diagnose();
  findings.insert(findings.end(), gpu.begin(), gpu.end());
  return findings;
}

}  // namespace gemmsmith
