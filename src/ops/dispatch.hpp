#pragma once

#include <memory>
#include <string_view>

#include "core/fail.hpp"
#include "cpu/backend.hpp"
#include "cuda/backend.hpp"

namespace gemmsmith {

/// Runs `action`, and puts the call's name before any refusal of a back end.
template <class Action>
auto in_call(std::string_view call, const Action& action) {
  try {
    return action();
  } catch (const InvalidType& error) {
    fail<InvalidType>("{}: {}", call, error.what());
  } catch (const InvalidArgument& error) {
    fail("{}: {}", call, error.what());
  }
}

/// Hands a product to the back end of `device`.
inline std::unique_ptr<problem::Executable> prepare_on(Device device, const problem::Product& product,
                                                       const Options& options) {
  if (device.kind == Device::Kind::cpu) return cpu::prepare(product, options);
  return cuda::prepare(product, options, device.index);
}

}  // namespace gemmsmith
