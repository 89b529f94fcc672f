#include "cuda/runtime/driver.hpp"

#include "core/fail.hpp"
#include "core/shared_library.hpp"

namespace gemmsmith::cuda {
namespace {

std::string describe(const Driver& api, int status) {
  const char* text = nullptr;
  api.cuGetErrorString(status, &text);
  return fmt::format("{} (CUDA error {})", text != nullptr ? text : "unknown error", status);
}

Driver load_driver() {
  Driver api;
  const auto library = SharedLibrary::open("libcuda.so.1", &api.failure);
  if (!library) return api;
#define GEMMSMITH_FIND(symbol, parameters) \
  if (!library->find(#symbol, api.symbol)) api.failure = "the driver is older than CUDA 12: it has no " #symbol;
  GEMMSMITH_DRIVER_FUNCTIONS(GEMMSMITH_FIND)
#undef GEMMSMITH_FIND
  if (!api.failure.empty()) return api;
  if (const int status = api.cuInit(0); status != 0) api.failure = describe(api, status);
  api.cuDriverGetVersion(&api.version);
  return api;
}

}  // namespace

const Driver& try_driver() {
  static const Driver& api =
      *new Driver(load_driver());  // Never destroyed: GPU memory may be freed as the process exits.
  return api;
}

const Driver& driver() {
  const Driver& api = try_driver();
  if (!api.failure.empty()) {
    fail<Error>("the NVIDIA driver cannot be used: {}. Run 'gemmsmith doctor' to see what is missing.", api.failure);
  }
  return api;
}

int installed_driver_version() {
  int version = 0;
  int (*get_version)(int*) = nullptr;
  const auto library = SharedLibrary::open("libcuda.so.1");
  if (library && library->find("cuDriverGetVersion", get_version)) get_version(&version);
  return version;
}

void check(int status, const char* doing) {
  if (status != 0) fail<Error>("the GPU failed while {}: {}.", doing, describe(try_driver(), status));
}

}  // namespace gemmsmith::cuda
