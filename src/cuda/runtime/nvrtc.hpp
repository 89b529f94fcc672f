#pragma once

#include <compare>
#include <cstddef>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "cuda/codegen/source.hpp"
#include "cuda/runtime/driver.hpp"

namespace gemmsmith::cuda {

// X(symbol, parameters). Each returns a status, which is 0 for success.
#define GEMMSMITH_NVRTC_FUNCTIONS(X)                                                                      \
  X(nvrtcVersion, (int*, int*))                                                                           \
  X(nvrtcGetNumSupportedArchs, (int*))                                                                    \
  X(nvrtcGetSupportedArchs, (int*))                                                                       \
  X(nvrtcCreateProgram, (Handle*, const char*, const char*, int, const char* const*, const char* const*)) \
  X(nvrtcCompileProgram, (Handle, int, const char* const*))                                               \
  X(nvrtcGetProgramLogSize, (Handle, std::size_t*))                                                       \
  X(nvrtcGetProgramLog, (Handle, char*))                                                                  \
  X(nvrtcGetCUBINSize, (Handle, std::size_t*))                                                            \
  X(nvrtcGetCUBIN, (Handle, char*))                                                                       \
  X(nvrtcGetPTXSize, (Handle, std::size_t*))                                                              \
  X(nvrtcGetPTX, (Handle, char*))                                                                         \
  X(nvrtcDestroyProgram, (Handle*))

struct Nvrtc {
#define GEMMSMITH_DECLARE(symbol, parameters) int(*symbol) parameters = nullptr;
  GEMMSMITH_NVRTC_FUNCTIONS(GEMMSMITH_DECLARE)
#undef GEMMSMITH_DECLARE
  /// Such as "13.0".
  std::string version;
  /// Its major and minor number.
  std::pair<int, int> numbers;
  std::string path;
  /// The compute capabilities that it compiles for, such as 90.
  std::vector<int> capabilities;
  /// Why there is no NVRTC, or empty if there is.
  std::string failure;
};

/// Finds and loads NVRTC on first use. It does not throw: see `Nvrtc::failure`.
const Nvrtc& nvrtc();

constexpr const char* nvrtc_remedy =
    "Install it with: pip install 'gemmsmith[cuda]' (for a CUDA 12 driver: pip install nvidia-cuda-nvrtc-cu12), or set "
    "GEMMSMITH_NVRTC to the path of libnvrtc.so.";

struct Cubin {
  /// Machine code or else PTX, which the driver compiles as it loads it.
  std::string image;
  /// What ptxas says of registers, spills and wgmma. It does not run for PTX.
  std::string log;
  /// The version of NVRTC that made it, such as "13.0".
  std::string compiler;

  /// Whether a driver of that version, such as 12080, can load it. 0 stands for any.
  bool loads_on(int driver_version) const;
};

/// The GPU that is to run a kernel.
struct Architecture {
  int capability = 0;
  /// Whether it is to get PTX even from a compiler that knows it.
  bool through_ptx = false;

  auto operator<=>(const Architecture&) const = default;
};

/// What a compiler of those `capabilities` is asked for: "sm_86" if it can be, or else the newest PTX that the GPU
/// runs, such as "compute_121".
std::string compiled_name(const Architecture& architecture, std::span<const int> capabilities);

/// All that decides a cubin, apart from the compiler's version.
struct Compilation {
  std::string source;
  std::span<const Header> headers;
  Architecture architecture;
  std::vector<std::string> options;
};

Cubin compile(const Compilation& compilation);

}  // namespace gemmsmith::cuda
