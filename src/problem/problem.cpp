// Turns a call into a `Product`.

#include "core/fail.hpp"
#include "epilogue/lower.hpp"
#include "problem/shapes.hpp"
#include "problem/validated.hpp"

namespace gemmsmith {
namespace problem {
namespace {

epilogue::CallTypes types_of(const Arguments& arguments, const Options& options) {
  epilogue::CallTypes types{{}, {}, options.precision};
  for (const Input& input : arguments.inputs) {
    if (const TensorView* tensor = input.tensor()) {
      types.inputs.push_back({tensor->dtype, false});
    } else {
      types.inputs.push_back({is_int32(input) ? DType::int32 : DType::float32, true});
    }
  }
  for (const TensorView& output : arguments.outputs) types.outputs.push_back(output.dtype);
  return types;
}

Matrix matrix_of(const TensorView& tensor, int slot, const Axes& axes, const Dims& batch) {
  Matrix matrix{slot, 0, tensor.dtype, axes.rows, axes.columns, axes.row_stride, axes.column_stride};
  for (int axis = -batch.size(); axis < 0; ++axis) {
    matrix.batch_strides.push_back(-axis <= axes.batch.size() ? axes.batch_strides[axis] : 0);
  }
  matrix.slot_aligned = reinterpret_cast<std::uintptr_t>(tensor.data) % 16 == 0;
  return matrix;
}

/// `lanes * width` columns of `matrix`, from column `first * width` on.
Matrix column_run(Matrix matrix, std::int64_t width, int first, int lanes) {
  matrix.offset += first * width * matrix.column_stride * size_of(matrix.dtype);
  matrix.columns = lanes * width;
  if (matrix.columns == 1) matrix.column_stride = 0;
  return matrix;
}

Product make_product(const Arguments& arguments, const Shapes& shapes, epilogue::Program program) {
  const TensorView& a = arguments.a.values();
  const TensorView& b = arguments.b.values();
  Product product;
  product.batch = shapes.batch;
  product.rows = shapes.m;
  product.width = shapes.widths.n / program.acc_lanes;
  product.depth = shapes.k;
  product.a = matrix_of(a, Slot::a, shapes.axes_of_a(a), shapes.batch);
  const Matrix whole_b = matrix_of(b, Slot::b, shapes.axes_of_b(b), shapes.batch);
  const int panel_lanes = program.acc_interleaved ? program.acc_lanes : 1;
  for (int first = 0; first < program.acc_lanes; first += panel_lanes) {
    product.b.push_back(column_run(whole_b, product.width, first, panel_lanes));
  }

  const auto port_matrix = [&](const TensorView& tensor, int slot, const epilogue::Port& port) {
    Matrix matrix = matrix_of(tensor, slot, shapes.axes_of(tensor), shapes.batch);
    matrix.rows = product.rows;
    return column_run(matrix, product.width, port.first, port.lanes);
  };
  for (const epilogue::Port& port : program.inputs) {
    const TensorView* tensor = arguments.inputs[port.argument].tensor();
    const TensorView number(nullptr, port.dtype, {});
    product.inputs.push_back(
        port_matrix(tensor != nullptr ? *tensor : number, Slot::first_input + port.argument, port));
  }
  for (const epilogue::Store& store : program.stores) {
    const int output = store.port.argument;
    product.outputs.push_back(port_matrix(arguments.outputs[output], Slot::first_output + output, store.port));
  }
  product.epilogue = std::move(program);
  return product;
}

}  // namespace
}  // namespace problem

Problem::Problem(const Epilogue& epilogue, const Arguments& arguments, const Options& options) {
  const epilogue::Graph& graph = epilogue.graph();
  if (options.max_sms && *options.max_sms < 1) {
    fail("{}: 'max_sms' is {}, but it must be at least 1. Leave it out to use every SM.", graph.name, *options.max_sms);
  }
  const problem::Shapes shapes = problem::infer_shapes(graph, arguments);
  problem::check_outputs(graph, arguments, shapes);
  auto validated = std::make_shared<problem::Validated>();
  validated->epilogue = epilogue;
  validated->options = options;
  validated->device = arguments.a.values().device;
  validated->signature.assign(arguments);
  validated->product = problem::with_merged_batch(problem::make_product(
      arguments, shapes, epilogue::lower(graph, shapes.widths, problem::types_of(arguments, options))));
  validated_ = std::move(validated);
}

}  // namespace gemmsmith
