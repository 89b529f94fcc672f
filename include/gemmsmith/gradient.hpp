#pragma once

// Derivatives of epilogues. They follow PyTorch's conventions where a function has a kink.

#include <functional>
#include <vector>

#include "gemmsmith/epilogue.hpp"
#include "gemmsmith/export.hpp"

namespace gemmsmith {

struct Vjp {
  std::vector<Value> outputs;
  /// Takes a cotangent per output, and gives one per primal.
  std::function<std::vector<Value>(const std::vector<Value>& cotangents)> pullback;
};

/// Applies `function` to `primals`, and gives its vector-Jacobian product too. Derivatives are with respect to the
/// function's arguments, position by position: it does not matter how the primals are related to each other, or to
/// values that the function captures, and nothing is summed for a primal that broadcasts.
GEMMSMITH_API Vjp vjp(const std::function<std::vector<Value>(const std::vector<Value>&)>& function,
                      const std::vector<Value>& primals);

}  // namespace gemmsmith
