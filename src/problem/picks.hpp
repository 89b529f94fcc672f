#pragma once

// A batch of which only a few matrices are needed, as an expert layer's is at a few tokens.

#include "problem/validated.hpp"

namespace gemmsmith::problem {

constexpr std::int64_t most_picks = 32;

/// Gives the problem's product its `picks`: a vector of up to `most_picks` int32 or int64. It must have one batch axis,
/// no other indices, and no reduction.
void place_picks(const TensorView& picks, Validated& problem);

}  // namespace gemmsmith::problem
