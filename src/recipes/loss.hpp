#pragma once

// What the two ways to the gradient of a head's logits share.

#include <limits>
#include <optional>

#include "recipes/layers.hpp"

namespace gemmsmith::recipes {

/// Labels that are no class.
constexpr int ignored_label = -1, bad_label = -2;

inline Value of_counted(const Value& label, const Value& value) {
  return where(label >= 0, value, where(label == ignored_label, 0.0, std::numeric_limits<double>::quiet_NaN()));
}

/// Turns a logit into a *score*.
struct Softcap {
  Value of(const Value& z) const { return limit ? *limit * tanh(z * (1 / *limit)) : z; }
  /// A logit's gradient, given its score and that one's gradient.
  Value pull_back(const Value& score, const Value& gradient) const {
    if (!limit) return gradient;
    const Value ratio = score * (1 / *limit);
    return gradient * (1.0 - ratio * ratio);
  }

  std::optional<double> limit;
};

/// An epilogue and its arguments, as they are put together.
struct LossJob : Pass {
  void run(Builder& builder) const { builder.product(Epilogue(names, values, builder.name), arguments, options); }

  std::optional<Options> options = {};
};

/// The gradient of a chunk's logits is `values`, with each row times its factor if there are `factors`.
struct LogitGradient {
  TensorView values = {};
  std::optional<TensorView> factors = {};
};

/// A chunk's part of each tensor. All but the first two have one column.
struct OddsChunk {
  TensorView x, weight, labels, normalizers, expected;
  Softcap cap;
};

/// For a head in bfloat16 with no bias and no label smoothing. It makes no pass over the logits. It also writes each
/// token's logsumexp to `normalizers`, and its target's score to `expected`.
LogitGradient find_odds(Builder& builder, const OddsChunk& chunk);

}  // namespace gemmsmith::recipes
