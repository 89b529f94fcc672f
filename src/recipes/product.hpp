#pragma once

// What a product in one pass shares with one in several passes or parts.

#include <vector>

#include "gradient/product.hpp"
#include "recipes/rule.hpp"

namespace gemmsmith::recipes {

/// A product's arguments by their roles.
struct Roles {
  /// Without outputs.
  work::ProductCall call(const Options& options) const;
  gradient::Targets targets() const;
  /// The sizes of an output's real values.
  Sizes output_sizes(const problem::Shapes& shapes, int output) const;

  Epilogue epilogue;
  Argument a, b;
  std::vector<Argument> inputs;
  Argument offsets = {}, k_offsets = {}, gather = {};
};

/// Adds the next output of `epilogue`, whose real values have the sizes `real`, to the call's results.
TensorView add_product_result(Call& call, const Epilogue& epilogue, const Sizes& real, DType dtype);

/// For each output of `product`, the roots of the inputs that it may overwrite. It also checks the whole product.
std::vector<std::vector<int>> find_in_place(const work::ProductCall& product, bool has_given_outputs);

void forward_product(Call& call, const Roles& roles);
void backward_product(Call& call, const Roles& roles);
/// For an epilogue that `has_parts`.
void forward_in_parts(Call& call, const Roles& roles);
void backward_in_parts(Call& call, const Roles& roles);
/// For any other that `has_passes`.
void forward_in_passes(Call& call, const Roles& roles);
void backward_in_passes(Call& call, const Roles& roles);

}  // namespace gemmsmith::recipes
