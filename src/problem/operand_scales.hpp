#pragma once

// Hands the operands' scales and zero points to the product: to its epilogue as input ports, unless they vary along k,
// are MX scales, or are the zero points of int4.

#include <vector>

#include "epilogue/lower.hpp"
#include "problem/shapes.hpp"
#include "problem/validated.hpp"

namespace gemmsmith::problem {

/// `tensor`, which is the scales or the zero points of the operand in `operand_slot`, in that operand's shape.
Matrix operand_cover(const Quantized& operand, const TensorView& tensor, int operand_slot, int slot, const Dims& batch);

/// The size of its blocks along k, if `tensor`, which is a part of the operand in `slot`, varies along k. Otherwise 0.
std::int64_t depth_of_blocks(const Quantized& operand, const TensorView& tensor, int slot);

/// Whether B has zero points that are subtracted from its values, as `Product::b_zero_points`. Any others correct the
/// finished sums.
bool subtracts_zero_points(const Arguments& arguments);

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
