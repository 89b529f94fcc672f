#pragma once

// Checks a call's operands and inputs, and infers its shapes by `numpy.matmul`'s rules.

#include <array>
#include <cstdint>
#include <optional>
#include <string>

#include "epilogue/graph.hpp"
#include "epilogue/widths.hpp"
#include "gemmsmith/problem.hpp"
#include "problem/product.hpp"

namespace gemmsmith::problem {

/// A tensor's axes sorted into batch, rows and columns. An axis that the tensor lacks has size 1.
struct Axes {
  Dims batch;
  Dims batch_strides;
  std::int64_t rows = 1;
  std::int64_t columns = 1;
  std::int64_t row_stride = 0;
  std::int64_t column_stride = 0;
};

struct Shapes {
  /// For a ragged product this is the groups, even where its results have no such axis.
  Dims batch;
  std::optional<Groups::Axis> ragged;
  std::int64_t m = 0;
  std::int64_t k = 0;
  epilogue::Widths widths;
  /// Whether some of the operands' scales vary along k, or are MX scales: either way, the product applies them.
  bool scales_along_k = false;
  /// What the operands' stored values are summed in.
  epilogue::Type sums_type = epilogue::Type::real;
  /// A vector as A takes the row axis away from results, and a vector as B the column axis.
  bool has_rows = true;
  bool has_columns = true;
  /// A bit for each axis of the batch and the matrix. Under ragged rows, all that is not per group has the groups' bit.
  struct Reduction {
    /// Those along which an output has one element.
    unsigned axes = 0;
    /// Those of them that its tensor lacks.
    unsigned dropped = 0;
  };
  std::array<Reduction, epilogue::max_outputs> reductions = {};

  Axes axes_of_a(const TensorView& a) const;
  Axes axes_of_b(const TensorView& b) const;
  /// For an input or an output.
  Axes axes_of(const TensorView& tensor) const;
  int rank() const { return batch.size() + (has_rows ? 1 : 0) + (has_columns ? 1 : 0); }
  /// For scales and zero points, this is their values' shape.
  Dims output_shape(int output) const;
  bool reduces(int output, int axis) const { return (reductions[output].axes >> axis & 1) != 0; }
  bool reduces_columns(int output) const { return has_columns && reduces(output, rank() - 1); }
  /// `tensor`, which broadcasts against an output, with an axis of size 1 for each that the output lacks.
  TensorView with_reduced_axes(const TensorView& tensor, int output) const;
};

Shapes infer_shapes(const epilogue::Graph& graph, const Arguments& arguments);

/// What errors call the tensor in a slot: "'a'", "'bias'", "'out'" or "'out[1]'".
std::string slot_name(const epilogue::Graph& graph, const Arguments& arguments, int slot);

}  // namespace gemmsmith::problem
