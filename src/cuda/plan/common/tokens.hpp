#pragma once

// The one size of a product that a model changes from call to call. A menu does not depend on it.

#include <cstdint>
#include <vector>

#include "problem/product.hpp"

namespace gemmsmith::cuda {

/// The numbers of tokens that a menu is chosen to serve well. Under ragged groups, they are those of the mean group.
constexpr std::int64_t token_ladder[] = {1,    2,    8,    16,   24,   32,   48,   64,   80,    100,   128,
                                         160,  192,  224,  256,  300,  384,  450,  512,  544,   577,   640,
                                         700,  768,  850,  1024, 1090, 1280, 1350, 1536, 1700,  2048,  2300,
                                         2560, 3072, 3500, 4096, 5000, 6144, 7000, 8192, 12288, 16384, 65536};

/// Tokens are M, but they are K where both operands have a line for each k, as in the gradient of a weight.
bool tokens_are_depth(const problem::Product& product);

/// Totals of tokens that together reach every kernel of a product's menu.
std::vector<std::int64_t> token_counts(const problem::Product& product);

/// The same product with another number of tokens, to be planned and never run.
problem::Product with_tokens(problem::Product product, std::int64_t tokens);

}  // namespace gemmsmith::cuda
