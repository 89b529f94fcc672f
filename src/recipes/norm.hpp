#pragma once

// RMSNorm as terms of the epilogues beside it. With r = (Σx²/width + ε)^-½ for each row, it is x·r·γ. A row's r
// commutes with the next product, so that takes x·γ, which needs no sum, and scales its result.

#include <functional>
#include <optional>

#include "recipes/layers.hpp"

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

/// A norm over the last axis of `x`. Each method adds its inputs to `pass`, so one pass takes each at most once.
class Norm {
 public:
  /// `squares` is where Σx² is, or is to be. It has x's shape, with a last size of 1.
  Norm(const NormFields& fields, const Argument& weight, const Argument& epsilon, const TensorView& x,
       const TensorView& squares);

  /// What a product in `dtype` takes in place of the norm's result.
  struct Folded {
    /// The real product, given the accumulator of `pass`.
    Value product(Pass& pass) const { return norm != nullptr ? acc() * norm->factor(pass) : acc(); }

    TensorView operand;
    /// Unless the operand is normalized already.
    const Norm* norm = nullptr;
  };
  /// Adds what the norm needs to `pass`, of which x is the `value`, and has `run` run it.
  Folded fold(Builder& builder, DType dtype, Pass& pass, const Value& value, const std::function<void()>& run) const;
  /// The same for an x that is in memory.
  Folded fold(Builder& builder, DType dtype) const;
  /// Only writes the squares.
  void measure(Builder& builder) const;

  struct Terms {
    Value x, factor, gain;
    Value unit() const { return x * factor; }
    Value result() const { return unit() * gain; }
  };
  Terms terms(Pass& pass) const;
  /// The norm's result, by a pass of its own.
  TensorView result(Builder& builder, DType dtype) const;

  /// Stores the weight's gradient, if that is wanted. `d` is the gradient of the norm's result.
  void store_weight_gradient(Builder& builder, Pass& pass, const Terms& terms, const Value& d) const;
  /// Stores Σ `products` over each row, and returns where. `pull_back` takes that of d and the norm's result, which
  /// equals that of the next product's result and its gradient.
  TensorView store_overlap(Builder& builder, Pass& pass, const Value& products) const;
  /// x's gradient. `cotangent` is that of the squares, which only a second derivative has.
  Value pull_back(Pass& pass, const Terms& terms, const Value& d, const TensorView& overlap,
                  const std::optional<TensorView>& cotangent) const;

 private:
  Value factor(Pass& pass) const;
  Value gain(Pass& pass) const;

  bool adds_one_;
  const Argument &weight_, &epsilon_;
  TensorView x_, squares_;
};

/// The rows of an argument that is normalized, or is added to a product.
TensorView stream_rows(Builder& builder, const Argument& x);

}  // namespace gemmsmith::recipes
