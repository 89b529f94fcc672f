#pragma once

// RMSNorm as terms of the epilogues beside it. With r = (Σx²/width + ε)^-½ for each row, it is x·r·γ. A row's r
// commutes with the next product, so that takes x·γ, which needs no sum, and scales its result.

#include <functional>
#include <optional>

#include "recipes/shared_input.hpp"

namespace gemmsmith::recipes {

/// The fields of every recipe with a norm.
struct NormFields {
  explicit NormFields(Fields& fields);

  /// The type in which `x`, once it is normalized, meets `weight`.
  DType product_type(const Argument& x, const Argument& weight) const;

  /// Whether γ is one more than the norm's weight.
  bool adds_one;
  std::optional<DType> product_dtype;
};

/// A norm over the last axis of `x`. Each method adds its inputs to `pass`.
class Norm {
 public:
  /// `squares` is where Σx² is, or is to be. It has x's shape, with a size of 1 for each axis of the norm. With an
  /// `outer_axis`, counted from the end, that and the last are one axis to the norm and its weight.
  Norm(const NormFields& fields, const Argument& weight, const Argument& epsilon, const TensorView& x,
       const TensorView& squares, std::optional<int> outer_axis = {});

  /// Makes the norm's result the `input` of some layers. It adds to `pass`, of which x is the `value`, and has `run`
  /// run that.
  void fold(Builder& builder, SharedInput& input, Pass& pass, const Value& value,
            const std::function<void()>& run) const;
  /// Only writes the squares.
  void measure(Pass& pass, const Value& x) const { pass.store(row_sum(x * x), squares_); }

  struct Terms {
    Value x, factor, gain;
    Value unit() const { return x * factor; }
    Value result() const { return unit() * gain; }
  };
  Terms terms(Pass& pass) const;
  /// The same where `pass` finds the squares too.
  Terms measured_terms(Pass& pass) const;

  /// Stores the weight's gradient, if that is wanted. `d` is the gradient of the norm's result.
  void store_weight_gradient(Builder& builder, Pass& pass, const Terms& terms, const Value& d) const;
  /// Stores Σ `products` over each row, and returns where. `pull_back` takes that of d and the norm's result, which
  /// equals that of the next product's result and its gradient.
  TensorView store_overlap(Builder& builder, Pass& pass, const Value& products) const;
  /// x's gradient. `cotangent` is that of the squares, which only a second derivative has.
  Value pull_back(Pass& pass, const Terms& terms, const Value& d, const Value& overlap,
                  const std::optional<TensorView>& cotangent) const;
  /// The overlap for that, where `pass` finds it too.
  Value found_overlap(Builder& builder, Pass& pass, const Terms& terms, const Value& d) const;

  struct Pull {
    /// Those of the layers' results. With none, x's gradient takes a pass of its own.
    std::vector<TensorView> overlaps;
    std::optional<TensorView> of_squares;
    /// What else goes into x's gradient, which is written to `dx`.
    Tensors others;
    std::optional<TensorView> dx;
  };
  /// The backward pass of `fold`, in the epilogue of `d`, the input's gradient. It returns the norm's result.
  TensorView pull_through(Builder& builder, const SharedInput& input, Sum d, Pull pull) const;
  /// That of `terms`, in two passes over `dy`. It takes no overlaps.
  void pull_alone(Builder& builder, const TensorView& dy, Pull pull) const;

 private:
  void store_gradient(Pass& pass, const Terms& terms, const Value& d, const Pull& pull) const;
  Value factor(Pass& pass) const { return factor(pass, pass.take("squares", squares_)); }
  Value factor(Pass& pass, const Value& squares) const;
  Value gain(Pass& pass) const;
  Value mean(const Value& total) const;
  Value row_sum(const Value& value) const;

  bool adds_one_;
  const Argument &weight_, &epsilon_;
  TensorView x_, squares_;
  std::vector<int> axes_ = {-1};
  /// The sizes of those.
  Dims span_;
};

}  // namespace gemmsmith::recipes
