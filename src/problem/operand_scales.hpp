#pragma once

// Hands the operands' scales and zero points to the product: to its epilogue as input ports, unless they vary along k
// or are MX scales.

#include <vector>

#include "epilogue/lower.hpp"
#include "problem/shapes.hpp"
#include "problem/validated.hpp"

namespace gemmsmith::problem {

/// `tensor`, which is the scales or the zero points of the operand in `operand_slot`, in that operand's shape.
Matrix operand_cover(const Quantized& operand, const TensorView& tensor, int operand_slot, int slot, const Dims& batch);

/// What `acc` is to the epilogue's author.
epilogue::Type acc_type(const Arguments& arguments, const Shapes& shapes);

struct OperandPorts {
  epilogue::Corrections corrections;
  std::vector<Matrix> matrices;

  /// A new port of `lanes` lanes that reads `matrix`.
  epilogue::Port add(const Matrix& matrix, int lanes);
  const Matrix& matrix_of(const epilogue::Port& port) const { return matrices[-1 - port.argument]; }
};

/// `product` has its operands. What must run before it is added to `preparations`.
OperandPorts place_scales(Product& product, const Arguments& arguments, const Shapes& shapes,
                          std::vector<Preparation>& preparations);

}  // namespace gemmsmith::problem
