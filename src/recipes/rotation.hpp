#pragma once

// RoPE by halves, and the views of a projection in which each head is a row.

#include "recipes/layers.hpp"

namespace gemmsmith::recipes {

/// Its tables are views that broadcast against what it rotates.
struct Rotation {
  Value apply(Pass& pass, const Value& x) const;
  /// The transpose of `apply`.
  Value apply_back(Pass& pass, const Value& dy) const;

  TensorView cos, sin;
  /// Whether both halves of a head share the tables, which are then half as wide.
  bool has_half_tables;
};

/// Views for a pass over `count` heads of each token, where `tokens` starts with the batch and the length.
class HeadAxes {
 public:
  HeadAxes(const Dims& tokens, std::int64_t count) : batch_(tokens[0]), length_(tokens[1]), count_(count) {}

  /// Of `width` values for each head of each token.
  TensorView by_head(Builder& builder, const TensorView& tensor, std::int64_t width) const {
    return ordered(builder.reshape(tensor, {batch_, length_, count_, width}));
  }
  /// Of a tensor of (batch or 1, length, width), or of one value for each token.
  TensorView by_position(const TensorView& table) const { return ordered(with_axis(table, 2)); }
  TensorView by_token(Builder& builder, const TensorView& column) const {
    return by_position(builder.reshape(column, {batch_, length_, 1}));
  }
  /// Of a vector with `width` values for each head.
  TensorView by_feature(Builder& builder, const TensorView& vector, std::int64_t width) const {
    return ordered(builder.reshape(vector, {1, 1, count_, width}));
  }
  /// That of the heads, from the end. A tile's rows are positions or heads, whichever there are more of.
  int axis() const { return length_ > count_ ? -3 : -2; }

 private:
  TensorView ordered(const TensorView& tensor) const { return axis() == -3 ? permuted(tensor, {0, 2, 1, 3}) : tensor; }

  std::int64_t batch_, length_, count_;
};

}  // namespace gemmsmith::recipes
