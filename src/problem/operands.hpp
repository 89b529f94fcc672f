#pragma once

#include <optional>
#include <vector>

#include "problem/product.hpp"
#include "problem/shapes.hpp"

namespace gemmsmith::problem {

/// A tensor as a matrix of the product, whose batch axes are `batch`.
Matrix matrix_of(const TensorView& tensor, int slot, const Axes& axes, const Dims& batch);

/// `count` columns of `matrix`, from column `first` on.
Matrix columns_of(Matrix matrix, std::int64_t first, std::int64_t count);

/// Whether B is two weights side by side that can be the panels of a split product.
bool comes_in_halves(const Operand& b);

/// Those of either ragged axis, if the call has one.
std::optional<Groups> groups_of(const Arguments& arguments, const Shapes& shapes);

/// Gives `product`, whose epilogue and sizes are set, its operands, groups and gather. Returns the copies that must run
/// before it, if B comes in parts that it cannot read where they lie.
std::vector<Product> place_operands(Product& product, const Arguments& arguments, const Shapes& shapes);

}  // namespace gemmsmith::problem
