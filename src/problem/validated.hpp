#pragma once

#include <optional>
#include <vector>

#include "gemmsmith/problem.hpp"
#include "problem/product.hpp"
#include "problem/signature.hpp"

namespace gemmsmith::problem {

/// What a `Problem` points to.
struct Validated {
  Epilogue epilogue;
  Options options;
  Device device;
  Signature signature;
  /// They fill the start of the workspace before the product runs.
  std::vector<Product> copies;
  Product product;
  /// The call's groups, if the product has no work that would read their offsets.
  std::optional<Groups> unread_groups;
};

/// Checks what may differ between runs of one plan, the addresses above all, and collects it.
Bindings bind(const Validated& problem, const Arguments& arguments);

}  // namespace gemmsmith::problem
