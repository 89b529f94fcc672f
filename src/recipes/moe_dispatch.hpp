#pragma once

// How an expert layer's tokens meet their experts. As a rule the slots are sorted, and the products have ragged rows.
// A few tokens need no sort, since a tile has rows for all of them anyway: each expert then has a row for every token,
// and only the experts that some token chose are multiplied.

#include "recipes/moe_checks.hpp"

namespace gemmsmith::recipes {

/// As an input of a product with ragged rows.
Input expert_bias(const Argument& bias);

class Dispatch {
 public:
  /// Whether a forward pass that keeps nothing is better off with no `order`.
  static bool skips_sort(const Builder& builder, const MoeLayer& layer, bool quantizes);

  Dispatch(Builder& builder, const MoeLayer& layer, const std::optional<SortedSlots>& order)
      : builder_(builder), layer_(layer), order_(order) {}

  /// Those of each matrix that comes after the first product.
  std::int64_t rows() const { return order_ ? layer_.slots : layer_.experts * layer_.tokens; }

  /// `x` has a row for each token.
  void multiply_tokens(const Epilogue& epilogue, const Operand& x, const Operand& weight, const Argument& bias,
                       const std::vector<TensorView>& outputs) const;
  void multiply_rows(const Epilogue& epilogue, const Operand& h, const Operand& weight, const Argument& bias,
                     const TensorView& y_rows) const;
  void combine(const TensorView& y_rows, const TensorView& out) const;

 private:
  TensorView by_expert(const TensorView& matrix) const;
  void multiply(const Epilogue& epilogue, Arguments arguments, const Argument& bias) const;

  Builder& builder_;
  const MoeLayer& layer_;
  std::optional<SortedSlots> order_;
};

}  // namespace gemmsmith::recipes
