#include "cuda/runtime/nvrtc.hpp"

#include <algorithm>
#include <charconv>
#include <filesystem>
#include <memory>
#include <optional>
#include <utility>

#include "core/environment.hpp"
#include "core/fail.hpp"
#include "core/shared_library.hpp"

namespace gemmsmith::cuda {
namespace {

namespace fs = std::filesystem;

/// The names that will do, best first. A driver cannot load what a newer major version of NVRTC compiles.
std::vector<std::string> library_names() {
  if (installed_driver_version() / 1000 == 12) return {"libnvrtc.so.12"};
  return {"libnvrtc.so.13", "libnvrtc.so.12"};
}

std::optional<SharedLibrary> find_library(std::string& failure) {
  if (const auto forced = environment("GEMMSMITH_NVRTC")) {
    auto library = SharedLibrary::open(*forced, &failure);
    if (!library) failure = "GEMMSMITH_NVRTC is set, but " + failure;
    return library;
  }
  const std::vector<std::string> names = library_names();
  for (const std::string& name : names) {
    if (auto library = SharedLibrary::already_loaded(name.c_str())) return library;
  }
  std::vector<fs::path> folders = library_folders();
  for (const char* variable : {"CUDA_HOME", "CUDA_PATH"}) {
    if (const auto root = environment(variable)) folders.push_back(fs::path(*root) / "lib64");
  }
  folders.insert(folders.end(), {"", "/usr/local/cuda/lib64"});  // A bare name asks the loader.
  for (const fs::path& folder : folders) {
    for (const std::string& name : names) {
      if (auto library = SharedLibrary::open(folder / name)) return library;
    }
  }
  failure = fmt::format("no {} was found", names.front());
  return std::nullopt;
}

Nvrtc load_nvrtc() {
  Nvrtc api;
  const std::optional<SharedLibrary> library = find_library(api.failure);
  if (!library) return api;
  api.path = library->path();
#define GEMMSMITH_FIND(symbol, parameters) \
  if (!library->find(#symbol, api.symbol)) api.failure = api.path + " has no " #symbol;
  GEMMSMITH_NVRTC_FUNCTIONS(GEMMSMITH_FIND)
#undef GEMMSMITH_FIND
  if (!api.failure.empty()) return api;
  auto& [major, minor] = api.numbers;
  api.nvrtcVersion(&major, &minor);
  api.version = fmt::format("{}.{}", major, minor);
  if (major < 12) api.failure = fmt::format("{} is version {}, and 12.0 is the least", api.path, api.version);
  int count = 0;
  api.nvrtcGetNumSupportedArchs(&count);
  api.capabilities.resize(count);
  api.nvrtcGetSupportedArchs(api.capabilities.data());
  // NVRTC opens this by its bare name, and does not look in its own folder.
  SharedLibrary::open(library->path().parent_path() / ("libnvrtc-builtins.so." + api.version));
  return api;
}

std::string read(Handle program, int (*get_size)(Handle, std::size_t*), int (*get)(Handle, char*)) {
  std::size_t size = 0;
  get_size(program, &size);
  std::string bytes(size, '\0');
  get(program, bytes.data());
  return bytes;
}

}  // namespace

const Nvrtc& nvrtc() {
  static const Nvrtc api = load_nvrtc();
  return api;
}

std::string compiled_name(const Architecture& architecture, std::span<const int> capabilities) {
  int newest = 0;
  for (const int capability : capabilities) {
    if (capability <= architecture.capability) newest = std::max(newest, capability);
  }
  if (newest == 0) fail<Error>("this NVRTC is too new to compile for sm_{}. {}", architecture.capability, nvrtc_remedy);
  if (newest < architecture.capability || architecture.through_ptx) return fmt::format("compute_{}", newest);
  // The suffix adds what one architecture alone has.
  const Target target{.capability = newest};
  return fmt::format("sm_{}{}", newest,
                     target.has_wgmma() || target.has_tcgen05() || target.has_scaled_mma() ? "a" : "");
}

bool Cubin::loads_on(int driver_version) const {
  int major = 0, minor = 0;
  const char* const end = compiler.data() + compiler.size();
  const char* const dot = std::from_chars(compiler.data(), end, major).ptr;
  if (dot != end) std::from_chars(dot + 1, end, minor);
  // Machine code loads on any driver of its major version. PTX needs one that is as new as its compiler.
  const int needed = 1000 * major + (image.starts_with("\177ELF") ? 0 : 10 * minor);
  return driver_version == 0 || needed <= driver_version;
}

Cubin compile(const Compilation& compilation) {
  const Nvrtc& api = nvrtc();
  if (!api.failure.empty()) {
    fail<Error>("a kernel that is not in the cache must be compiled, which needs NVRTC, but {}. {}", api.failure,
                nvrtc_remedy);
  }
  std::vector<const char*> names;
  std::vector<const char*> texts;
  for (const Header& header : compilation.headers) {
    names.push_back(header.name);
    texts.push_back(header.text);
  }
  const std::string name = compiled_name(compilation.architecture, api.capabilities);
  const std::string architecture = "--gpu-architecture=" + name;
  std::vector<const char*> options = {architecture.c_str()};
  for (const std::string& option : compilation.options) options.push_back(option.c_str());
  // A kernel from NVRTC's own cache comes without ptxas's log, which the planner reads for spills.
  if (api.numbers >= std::pair(12, 9)) options.push_back("--no-cache");

  Handle program = nullptr;
  int status = api.nvrtcCreateProgram(&program, compilation.source.c_str(), "gemmsmith.cu",
                                      static_cast<int>(names.size()), texts.data(), names.data());
  if (status != 0) fail<Error>("NVRTC could not start a compilation (error {}).", status);
  const std::unique_ptr<Handle, int (*)(Handle*)> owner(&program, api.nvrtcDestroyProgram);
  status = api.nvrtcCompileProgram(program, static_cast<int>(options.size()), options.data());
  std::string log = read(program, api.nvrtcGetProgramLogSize, api.nvrtcGetProgramLog);
  std::erase(log, '\0');
  if (status != 0) {
    const bool is_old = api.numbers < std::pair(12, 5);
    fail<Error>("NVRTC {} failed to compile a kernel for {} (error {}).{}\n{}", api.version, name, status,
                is_old ? " Some instructions for fp8 and sparse operands need NVRTC 12.5, so try a newer one." : "",
                log);
  }
  if (name.starts_with("compute_")) return {read(program, api.nvrtcGetPTXSize, api.nvrtcGetPTX), log, api.version};
  return {read(program, api.nvrtcGetCUBINSize, api.nvrtcGetCUBIN), log, api.version};
}

}  // namespace gemmsmith::cuda
