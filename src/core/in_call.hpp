#pragma once

#include <string>
#include <string_view>

#include "gemmsmith/error.hpp"

namespace gemmsmith {

/// Runs `action`, and puts the call's name before any refusal that lacks it.
template <class Action>
auto in_call(std::string_view call, const Action& action) {
  const auto named = [call](std::string_view message) {
    const std::string prefix = std::string(call) + ": ";
    return (message.starts_with(prefix) ? "" : prefix) + std::string(message);
  };
  try {
    return action();
  } catch (const InvalidType& error) {
    throw InvalidType(named(error.what()));
  } catch (const InvalidArgument& error) {
    throw InvalidArgument(named(error.what()));
  }
}

}  // namespace gemmsmith
