#pragma once

// The products of a backward pass. Their operands are transposes, which need not suit a single product.

#include <optional>

#include "work/builder.hpp"

namespace gemmsmith::gradient {

/// A gradient as the operand of a product. Its real values are `values · scale`.
struct Narrowed {
  TensorView values;
  std::optional<TensorView> scale = {};
};

/// The greatest finite magnitude of `x`.
Value largest_of(const Value& x);

/// `x` in `dtype`. float16 has too little range for a gradient, so there it is scaled by a power of two. Only rows
/// within the `offsets` count. `largest` is `largest_of(x)`, if that is known.
Narrowed narrowed(work::Builder& builder, const TensorView& x, DType dtype,
                  const std::optional<TensorView>& offsets = {}, std::optional<TensorView> largest = {});

/// The real values of one part of an operand, for a product in `dtype`. Beside float16 they are float32, since scales
/// may take them out of its range. Scales with an axis of groups stay with their values.
Operand widened(work::Builder& builder, const Operand& part, DType dtype);

/// Runs `epilogue` on `a · b · scale`.
void multiply(work::Builder& builder, const Epilogue& epilogue, Arguments call,
              const std::optional<TensorView>& scale = {});

/// Contributes `a · b · scale` to `target`.
void multiply(work::Builder& builder, Operand a, Operand b, const std::optional<TensorView>& scale,
              const TensorView& target, const work::Indices& indices = {});

}  // namespace gemmsmith::gradient
