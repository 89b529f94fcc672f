#pragma once

#include "problem/shapes.hpp"
#include "problem/validated.hpp"

namespace gemmsmith::problem {

/// Sets the `work` and `in_tile` of `problem` from its `product`, which is complete but for the scales of its
/// quantizing stores. Where a back end is not to serve such a store, it goes to the workspace in fp32 and is quantized
/// from there.
void place_quantizations(Product product, const Arguments& arguments, const Shapes& shapes, Validated& problem);

}  // namespace gemmsmith::problem
