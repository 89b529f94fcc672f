#pragma once

// What a block adds to the residual stream.

#include <optional>

#include "recipes/norm.hpp"

namespace gemmsmith::recipes {

/// One linear layer, with an input of its own, whose result is added to `x`.
class Branch {
 public:
  Branch(Builder& builder, const Argument& input, const LinearLayer& layer, Keeper& keeper);

  static void check(const Argument& x, const Argument& input, const LinearLayer& layer);
  /// Whether anything of it has a gradient that is wanted.
  bool is_wanted() const;
  Sum forward();
  void backward(const TensorView& given);

 private:
  Builder& builder_;
  const Argument& input_;
  TensorView rows_;
  SharedInput shared_;
};

/// Adds a product's result z to the stream, after a norm of z if that has a weight. It then keeps z and its squares.
class Residual {
 public:
  /// `sizes` are those of z as a matrix.
  Residual(Builder& builder, const NormFields& fields, const Argument& weight, const Argument& epsilon, DType dtype,
           const Sizes& sizes, Keeper& keeper);

  Sum forward(Sum z, const TensorView& stream) const;
  /// z's gradient.
  TensorView backward(const TensorView& dy) const;

 private:
  Builder& builder_;
  Kept z_ = {}, squares_ = {};
  std::optional<Norm> norm_ = {};
};

}  // namespace gemmsmith::recipes
