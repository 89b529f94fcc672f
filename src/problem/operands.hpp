#pragma once

#include <optional>
#include <vector>

#include "problem/product.hpp"
#include "problem/shapes.hpp"
#include "problem/validated.hpp"

namespace gemmsmith::problem {

/// A tensor as a matrix of the product, whose batch axes are `batch`.
Matrix matrix_of(const TensorView& tensor, int slot, const Axes& axes, const Dims& batch);

/// `count` columns of `matrix`, from column `first` on.
Matrix columns_of(Matrix matrix, std::int64_t first, std::int64_t count);

/// The columns of an input's or output's `matrix` that are `port`'s, with the product's rows.
Matrix port_matrix(Matrix matrix, const epilogue::Port& port, const Product& product);

Matrix column_of(const TensorView& vector, int slot, const Dims& batch);

/// Cuts `b` into `count` panels, and adds them to `panels`.
void add_panels(const Matrix& b, int count, std::vector<Matrix>& panels);

/// One launch reads at most two parts of each operand.
void check_two_parts(std::string_view call, const Arguments& arguments);

/// Whether B is two weights side by side.
bool joins_columns(const Operand& b);
/// Whether B is two weights side by side that can be the panels of a split product.
bool comes_in_halves(const Operand& b);

/// Copies two matrices side by side into `whole`.
void copy_side_by_side(const Dims& batch, const Matrix& left, const Matrix& right, const Matrix& whole,
                       std::string_view purpose, std::vector<Preparation>& preparations);

/// Joins two weights, or their MX scales, in the workspace. The whole is contiguous along k, unless it is joined along
/// a ragged k or packed along its columns.
Matrix join_in_workspace(Product& product, const Matrix& first, const Matrix& second, bool along_k,
                         std::string_view purpose, std::vector<Preparation>& copies);

/// A matrix of a tensor in the shape of the operand in `slot`, as the product takes it: a vector as B is a column.
Matrix as_operand(const Matrix& matrix, int slot, const TensorView& values);

/// Those of either ragged axis, if the call has one.
std::optional<Groups> groups_of(const Arguments& arguments, const Shapes& shapes);

/// Gives `product`, whose lanes and sizes are set, its operands, groups and gather. Returns the copies that must run
/// before it, if an operand comes in parts that it cannot read where they lie.
std::vector<Preparation> place_operands(std::string_view call, Product& product, const Arguments& arguments,
                                        const Shapes& shapes);

}  // namespace gemmsmith::problem
