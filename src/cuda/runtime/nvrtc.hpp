#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <vector>

#include "cuda/codegen/source.hpp"
#include "cuda/runtime/driver.hpp"

namespace gemmsmith::cuda {

// X(symbol, parameters). Each returns a status, which is 0 for success.
#define GEMMSMITH_NVRTC_FUNCTIONS(X)                                                                      \
  X(nvrtcVersion, (int*, int*))                                                                           \
  X(nvrtcCreateProgram, (Handle*, const char*, const char*, int, const char* const*, const char* const*)) \
  X(nvrtcCompileProgram, (Handle, int, const char* const*))                                               \
  X(nvrtcGetProgramLogSize, (Handle, std::size_t*))                                                       \
  X(nvrtcGetProgramLog, (Handle, char*))                                                                  \
  X(nvrtcGetCUBINSize, (Handle, std::size_t*))                                                            \
  X(nvrtcGetCUBIN, (Handle, char*))                                                                       \
  X(nvrtcDestroyProgram, (Handle*))

struct Nvrtc {
#define GEMMSMITH_DECLARE(symbol, parameters) int(*symbol) parameters = nullptr;
  GEMMSMITH_NVRTC_FUNCTIONS(GEMMSMITH_DECLARE)
#undef GEMMSMITH_DECLARE
  /// Such as "13.0".
  std::string version;
  std::string path;
  /// Why there is no NVRTC, or empty if there is.
  std::string failure;
};

/// Finds and loads NVRTC on first use. It does not throw: see `Nvrtc::failure`.
const Nvrtc& nvrtc();

constexpr const char* nvrtc_remedy =
    "Install it with: pip install 'gemmsmith[cuda]' (for a CUDA 12 driver: pip install nvidia-cuda-nvrtc-cu12), or set "
    "GEMMSMITH_NVRTC to the path of libnvrtc.so.";

struct Cubin {
  std::string image;
  /// What ptxas says of registers, spills and wgmma.
  std::string log;
};

/// All that decides a cubin, apart from the compiler's version.
struct Compilation {
  std::string source;
  std::span<const Header> headers;
  std::vector<std::string> options;
};

Cubin compile(const Compilation& compilation);

}  // namespace gemmsmith::cuda
