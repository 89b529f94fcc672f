#pragma once

// An epilogue with no product may use one reduction again, if that is its last output and keeps its axes in float32.
// That is two passes, but a kernel whose tile holds all the terms of each result makes them one.

#include <optional>

#include "problem/validated.hpp"

namespace gemmsmith::problem {

struct Reuse {
  struct Pass {
    Epilogue epilogue;
    Arguments arguments;
  };
  /// The first only reduces. The second has that result as a last input, and writes the other outputs.
  Pass first, second;
  /// The second, with the reduction as its last output again.
  Pass both;
};

/// None for any other call.
std::optional<Reuse> find_reuse(const Epilogue& epilogue, const Arguments& arguments);

/// Its tasks read the call's own slots. The caller is to add the call's epilogue and signature.
Validated validate(const Reuse& reuse, const Options& options);

/// The problem of a recipe's step. Unlike a user's, it may be a `Reuse`, or have `Product::picks`.
Problem of_step(const Epilogue& epilogue, const Arguments& arguments, const Options& options,
                const std::optional<TensorView>& picks = {});

}  // namespace gemmsmith::problem
