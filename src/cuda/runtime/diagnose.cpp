#include "cuda/runtime/diagnose.hpp"

#include <fmt/ranges.h>
#include <unistd.h>

#include "cuda/plan/common/forms.hpp"
#include "cuda/runtime/disk_cache.hpp"
#include "cuda/runtime/gpu.hpp"
#include "cuda/runtime/nvrtc.hpp"

namespace gemmsmith::cuda {
namespace {

Finding find_gpu(int index) {
  const Gpu& found = gpu(index);
  const Target& hardware = found.hardware;
  Finding finding{fmt::format("GPU {}", index), false,
                  fmt::format("{}, {}, {} SMs, {} KiB of shared memory for a block", found.name, hardware.name(),
                              hardware.sms, hardware.shared_bytes / 1024),
                  hardware.supported() ? found.emulation_failure : fmt::format("{}.", supported_gpus)};
  finding.found = finding.remedy.empty();
  if (found.target.emulated_on != 0) finding.detail += ", emulating " + found.target.name();
  return finding;
}

Finding find_forms(int index, const Target& target) {
  std::vector<std::string_view> on, off;
  for (const Form form : forms_of(target)) (is_proven(form, target) ? on : off).push_back(name_of(form));
  Finding finding{fmt::format("GPU {}'s own kernels", index), !on.empty(),
                  on.empty() ? "not verified here" : fmt::format("verified for {}", fmt::join(on, ", "))};
  if (!off.empty()) {
    finding.remedy =
        fmt::format("The portable kernel runs {} products until 'gemmsmith verify' has passed and found these faster.",
                    fmt::join(off, ", "));
  }
  return finding;
}

std::vector<Finding> find_gpus() {
  const Driver& api = try_driver();
  if (!api.failure.empty()) {
    return {{"NVIDIA driver", false, api.failure,
             "To use a GPU, install an NVIDIA driver for CUDA 12.1 or later. The CPU back end needs none."}};
  }
  std::vector<Finding> findings = {
      {"NVIDIA driver", true, fmt::format("for CUDA {}.{}", api.version / 1000, api.version % 1000 / 10)}};
  for (int index = 0; index < gpu_count(); ++index) {
    findings.push_back(find_gpu(index));
    if (const Target& target = gpu(index).target; !forms_of(target).empty())
      findings.push_back(find_forms(index, target));
  }
  return findings;
}

Finding find_nvrtc() {
  const Nvrtc& api = nvrtc();
  if (!api.failure.empty()) return {"NVRTC", false, api.failure, nvrtc_remedy};
  if (const int driver = installed_driver_version(); driver != 0 && api.numbers.first > driver / 1000)
    return {"NVRTC", false, fmt::format("{} at {} is too new for the driver", api.version, api.path), nvrtc_remedy};
  return {"NVRTC", true, fmt::format("{} at {}", api.version, api.path)};
}

Finding find_cache() {
  constexpr const char* remedy = "Set GEMMSMITH_CACHE_DIR to a writable folder, or every process compiles anew.";
  const std::optional<DiskCache> cache = DiskCache::standard();
  if (!cache) return {"kernel cache", false, "HOME is not set", remedy};
  if (const auto open = cache->open_folder()) {
    return {"kernel cache", false, fmt::format("every user may write {}, so no code is loaded from it", open->string()),
            "Run 'chmod -R o-w' on it if you trust what it holds, or set GEMMSMITH_CACHE_DIR to a folder of your own."};
  }
  std::error_code error;
  std::filesystem::path existing = std::filesystem::absolute(cache->folder(), error);
  while (!std::filesystem::exists(existing, error) && existing.has_relative_path()) existing = existing.parent_path();
  if (!std::filesystem::is_directory(existing, error) || access(existing.c_str(), W_OK) != 0) {
    return {"kernel cache", false, fmt::format("{} cannot be written", cache->folder().string()), remedy};
  }
  return {"kernel cache", true, cache->folder().string()};
}

}  // namespace

std::vector<Finding> diagnose() {
  std::vector<Finding> findings = find_gpus();
  findings.push_back(find_nvrtc());
  findings.push_back(find_cache());
  return findings;
}

}  // namespace gemmsmith::cuda
