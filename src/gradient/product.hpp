#pragma once

#include <optional>
#include <vector>

#include "epilogue/gradient.hpp"
#include "gemmsmith/work.hpp"
#include "problem/shapes.hpp"
#include "work/builder.hpp"

namespace gemmsmith::gradient {

/// Where the gradients of a product's arguments go. Those that are left out are not wanted.
struct Targets {
  /// Per part.
  Tensors a, b;
  Tensors inputs;
};

/// Whether an output of `epilogue` can have a cotangent, given its type.
bool is_differentiable(const Epilogue& epilogue, int output, DType dtype);

/// The derivative of one fused product, for the types and shapes of its arguments and outputs.
class ProductDerivative {
 public:
  ProductDerivative(const work::ProductCall& call, Targets targets);

  /// The epilogue to run in place of the call's. It may have one more output, of `saved_type`, for the backward pass.
  const Epilogue& forward() const { return forward_.forward; }
  DType saved_type() const { return forward_.saved_type; }

  /// `outputs` are those of `forward`, and `cotangents` has a tensor or nothing for each.
  void backward(work::Builder& builder, const std::vector<TensorView>& outputs, Tensors cotangents) const;

 private:
  Arguments arguments_;
  Targets targets_;
  problem::Shapes shapes_;
  /// In which the operands' gradients are multiplied.
  DType gradient_type_;
  epilogue::GradientRequest request_;
  epilogue::Gradient forward_;
};

}  // namespace gemmsmith::gradient
