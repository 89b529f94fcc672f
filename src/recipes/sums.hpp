#pragma once

// A sum of products with one epilogue, in as few launches as can be: two are the segments of one product's K, and any
// other is stored for the next to add.

#include <optional>
#include <vector>

#include "recipes/layers.hpp"

namespace gemmsmith::recipes {

/// `a · b · scale ⊙ mask`.
struct Addend {
  Operand a, b;
  std::optional<TensorView> scale = {}, mask = {};
};

/// The last product of a sum. Its user stores what it makes of `value` in `pass`, and runs it.
struct Sum {
  /// It may be absent.
  void add_bias(const Argument& bias) { value = bias ? value + pass.take("bias", bias.input()) : value; }
  void run(Builder& builder);

  Pass pass;
  Value value;
  /// Whether its B may be the transpose of a weight.
  bool is_backward = false;
};

inline bool is_same_scale(const std::optional<TensorView>& first, const std::optional<TensorView>& second) {
  return first && second ? first->data == second->data : !first && !second;
}

/// Two matrices as one, if the columns of the second follow those of the first.
std::optional<TensorView> as_one_matrix(TensorView first, const TensorView& second);

/// A pass by itself, in the form of a sum of no products.
Sum no_product(const Builder& builder, const Dims& shape);

/// Adds the jobs of all products but the last. The `small` ones come first, since they lose less by being stored, which
/// is in `small_type`.
Sum sum_of(Builder& builder, const std::vector<Addend>& small, std::vector<Addend> large, DType small_type,
           bool is_backward);

}  // namespace gemmsmith::recipes
