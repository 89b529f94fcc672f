#pragma once

#include <memory>
#include <string_view>

#include "core/fail.hpp"
#include "core/in_call.hpp"
#include "cpu/backend.hpp"
#include "cuda/backend.hpp"

namespace gemmsmith {

/// Hands a product to the back end of `device`.
inline std::unique_ptr<problem::Executable> prepare_on(Device device, const problem::Product& product,
                                                       const Options& options) {
  if (device.kind == Device::Kind::cpu) return cpu::prepare(product, options);
  return cuda::prepare(product, options, device.index);
}

}  // namespace gemmsmith
