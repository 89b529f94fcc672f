#pragma once

// Whether strided tensors share memory. The answers are exact, except that layouts too tangled to settle within a
// bounded search count as overlapping.

#include "gemmsmith/tensor.hpp"

namespace gemmsmith::problem {

bool overlap(const TensorView& a, const TensorView& b);
bool overlaps_itself(const TensorView& tensor);

/// Whether `input`, broadcast against `output`, is the same memory element for element.
bool same_elements(const TensorView& input, const TensorView& output);

}  // namespace gemmsmith::problem
