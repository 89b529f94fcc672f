#pragma once

// The Python module uses this too, so it needs only public headers.

#include <string>
#include <string_view>

#include "gemmsmith/error.hpp"

namespace gemmsmith {

/// Runs `action`, and puts the call's name before any refusal.
template <class Action>
auto in_call(std::string_view call, const Action& action) {
  try {
    return action();
  } catch (const InvalidType& error) {
    throw InvalidType(std::string(call) + ": " + error.what());
  } catch (const InvalidArgument& error) {
    throw InvalidArgument(std::string(call) + ": " + error.what());
  }
}

}  // namespace gemmsmith
