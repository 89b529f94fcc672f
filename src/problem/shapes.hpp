#pragma once

// Checks a call's operands and inputs, and infers its shapes by `numpy.matmul`'s rules.

#include <cstdint>
#include <string>

#include "epilogue/graph.hpp"
#include "epilogue/widths.hpp"
#include "gemmsmith/problem.hpp"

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
  Dims batch;
  std::int64_t m = 0;
  std::int64_t k = 0;
  epilogue::Widths widths;
  /// A vector as A takes the row axis away from results, and a vector as B the column axis.
  bool has_rows = true;
  bool has_columns = true;

  Axes axes_of_a(const TensorView& a) const;
  Axes axes_of_b(const TensorView& b) const;
  /// For an input or an output.
  Axes axes_of(const TensorView& tensor) const;
  Dims output_shape(int output) const;
};

Shapes infer_shapes(const epilogue::Graph& graph, const Arguments& arguments);

/// Checks `arguments.outputs` against the inferred shapes.
void check_outputs(const epilogue::Graph& graph, const Arguments& arguments, const Shapes& shapes);

/// What errors call the tensor in a slot: "'a'", "'bias'", "'out'" or "'out[1]'".
std::string slot_name(const epilogue::Graph& graph, int slot);

}  // namespace gemmsmith::problem
