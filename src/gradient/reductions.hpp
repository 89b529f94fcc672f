#pragma once

// The passes over a product's positions, and the derivatives of reductions, which are made of such passes.

#include <functional>
#include <vector>

#include "epilogue/gradient.hpp"
#include "gemmsmith/work.hpp"
#include "problem/shapes.hpp"
#include "work/builder.hpp"

namespace gemmsmith::gradient {

/// The positions of a product, as a batch of matrices even if an operand is a vector.
struct Positions {
  Positions(const problem::Shapes& own, const Arguments& arguments);

  /// An input or an output, with the axes that the call lacks.
  TensorView as_matrix(TensorView tensor) const;
  /// Runs `pass` on its arguments among the `known`. `place` gives the memory of each output, which it returns.
  std::vector<TensorView> run(work::Builder& builder, const epilogue::Gradient::Pass& pass,
                              const std::vector<Input>& known,
                              const std::function<TensorView(int output, const Dims& shape)>& place) const;

  const problem::Shapes& shapes;
  work::Indices indices;
  Dims shape;
};

/// Makes each cotangent a matrix, and that of a reduction the cotangent of the value that it reduces. It also gives
/// the `inputs` that are initial values their gradients.
void spread_reductions(work::Builder& builder, const Positions& positions, const epilogue::Gradient& derivative,
                       const std::vector<Input>& known, const std::vector<Input>& inputs, const Tensors& targets,
                       Tensors& cotangents);

}  // namespace gemmsmith::gradient
