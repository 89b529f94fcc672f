#include "problem/shapes.hpp"

#include <algorithm>
#include <cmath>

#include "core/fail.hpp"
#include "problem/overlap.hpp"
#include "problem/product.hpp"

namespace gemmsmith::problem {
namespace {

using epilogue::Graph;

Axes sort_axes(const TensorView& tensor, bool has_rows, bool has_columns) {
  Axes axes;
  int rank = tensor.shape.size();
  const auto take = [&](std::int64_t& size, std::int64_t& stride) {
    size = tensor.shape[--rank];
    stride = size == 1 ? 0 : tensor.strides[rank];
  };
  if (has_columns && rank > 0) take(axes.columns, axes.column_stride);
  if (has_rows && rank > 0) take(axes.rows, axes.row_stride);
  for (int axis = 0; axis < rank; ++axis) {
    axes.batch.push_back(tensor.shape[axis]);
    axes.batch_strides.push_back(tensor.shape[axis] == 1 ? 0 : tensor.strides[axis]);
  }
  return axes;
}

/// The rules that every tensor of a call keeps.
void check_tensor(const Graph& graph, int slot, const TensorView& tensor, Device device) {
  const auto name = [&] { return slot_name(graph, slot); };
  if (tensor.device != device) {
    fail("{}: {} is on {} and 'a' is on {}, but a call's tensors must share a device. Move one of them.", graph.name,
         name(), to_string(tensor.device), to_string(device));
  }
  if (tensor.shape.size() != tensor.strides.size()) {
    fail("{}: {} has the shape {} and the strides {}, but it needs one stride per axis.", graph.name, name(),
         to_string(tensor.shape), to_string(tensor.strides));
  }
  double count = 1;
  double span = 0;
  for (int axis = 0; axis < tensor.shape.size(); ++axis) {
    const std::int64_t size = tensor.shape[axis];
    if (size < 0 || size > INT32_MAX) {
      fail("{}: {} is {}, but each size must be from 0 to 2^31 - 1. Split the call.", graph.name, name(),
           to_string(tensor.shape));
    }
    count *= static_cast<double>(std::max<std::int64_t>(size, 1));
    if (size > 1) span += static_cast<double>(size) * std::abs(static_cast<double>(tensor.strides[axis]));
  }
  if (std::max(count, span) * size_of(tensor.dtype) >= 0x1p60) {
    fail("{}: {} is {} with strides {}, which is more than 2^60 bytes. Check them.", graph.name, name(),
         to_string(tensor.shape), to_string(tensor.strides));
  }
}

void check_operands(const Graph& graph, const TensorView& a, const TensorView& b) {
  for (const auto& [slot, operand] : {std::pair(Slot::a, &a), std::pair(Slot::b, &b)}) {
    check_tensor(graph, slot, *operand, a.device);
    if (operand->shape.empty()) {
      fail("{}: {} has no axes, but an operand needs at least one. To scale by a number, use an epilogue.", graph.name,
           slot_name(graph, slot));
    }
    if (epilogue::type_of(operand->dtype) != epilogue::Type::real || operand->dtype == DType::float64) {
      fail<InvalidType>("{}: {} is {}, but operands are bfloat16 or float16, or float32 on the CPU. Convert it.",
                        graph.name, slot_name(graph, slot), to_string(operand->dtype));
    }
  }
  if (a.dtype != b.dtype) {
    fail<InvalidType>("{}: 'a' is {} and 'b' is {}, but the operands must have one type. Convert one of them.",
                      graph.name, to_string(a.dtype), to_string(b.dtype));
  }
}

void broadcast_batch(const Graph& graph, int slot, const TensorView& tensor, const Dims& own, Dims& batch) {
  Dims result;
  for (int axis = -std::max(own.size(), batch.size()); axis < 0; ++axis) {
    const std::int64_t ours = -axis <= own.size() ? own[axis] : 1;
    const std::int64_t theirs = -axis <= batch.size() ? batch[axis] : 1;
    if (ours != theirs && ours != 1 && theirs != 1) {
      fail("{}: {} is {}, but its batch axes {} do not broadcast against {}. Each must be equal or 1.", graph.name,
           slot_name(graph, slot), to_string(tensor.shape), to_string(own), to_string(batch));
    }
    result.push_back(ours == 1 ? theirs : ours);
  }
  batch = result;
}

std::vector<std::int64_t> check_inputs(const Graph& graph, const Arguments& arguments, Shapes& shapes) {
  if (arguments.inputs.size() != graph.inputs.size()) {
    fail("{}: got {} input(s), but the epilogue takes {}.", graph.name, arguments.inputs.size(), graph.inputs.size());
  }
  std::vector<std::int64_t> columns(graph.inputs.size(), 1);
  for (int i = 0; i < std::ssize(columns); ++i) {
    const TensorView* tensor = arguments.inputs[i].tensor();
    if (tensor == nullptr) continue;
    check_tensor(graph, Slot::first_input + i, *tensor, arguments.a.values().device);
    if (!graph.input_is_used[i]) continue;
    const Axes axes = shapes.axes_of(*tensor);
    if (axes.rows != 1 && axes.rows != shapes.m) {
      fail("{}: '{}' is {}, but the product has {} rows. An input must have as many, or 1.", graph.name,
           graph.inputs[i], to_string(tensor->shape), shapes.m);
    }
    broadcast_batch(graph, Slot::first_input + i, *tensor, axes.batch, shapes.batch);
    columns[i] = axes.columns;
  }
  return columns;
}

}  // namespace

Axes Shapes::axes_of_a(const TensorView& a) const { return sort_axes(a, has_rows, true); }
Axes Shapes::axes_of_b(const TensorView& b) const { return sort_axes(b, true, has_columns); }
Axes Shapes::axes_of(const TensorView& tensor) const { return sort_axes(tensor, has_rows, has_columns); }

Dims Shapes::output_shape(int output) const {
  Dims shape = batch;
  if (has_rows) shape.push_back(m);
  if (has_columns) shape.push_back(widths.columns(widths.outputs[output]));
  return shape;
}

Shapes infer_shapes(const Graph& graph, const Arguments& arguments) {
  const TensorView& a = arguments.a.values();
  const TensorView& b = arguments.b.values();
  check_operands(graph, a, b);
  Shapes shapes;
  shapes.has_rows = a.shape.size() > 1;
  shapes.has_columns = b.shape.size() > 1;
  const Axes left = shapes.axes_of_a(a);
  const Axes right = shapes.axes_of_b(b);
  if (left.columns != right.rows) {
    fail("{}: 'a' is {} and 'b' is {}, but a's columns must equal b's rows.{}", graph.name, to_string(a.shape),
         to_string(b.shape),
         left.columns == right.columns ? " If b is a linear layer's weight, pass its transpose." : "");
  }
  shapes.m = left.rows;
  shapes.k = left.columns;
  shapes.batch = left.batch;
  broadcast_batch(graph, Slot::b, b, right.batch, shapes.batch);
  shapes.widths = epilogue::infer_widths(graph, right.columns, check_inputs(graph, arguments, shapes));
  const auto is_plain = [](epilogue::Quarters width) { return width == epilogue::product_width; };
  if (!shapes.has_columns && !std::ranges::all_of(shapes.widths.outputs, is_plain)) {
    fail("{}: 'b' is {}, so the result has no columns to join. Give b the shape (K, 1).", graph.name,
         to_string(b.shape));
  }
  return shapes;
}

void check_outputs(const Graph& graph, const Arguments& arguments, const Shapes& shapes) {
  if (arguments.outputs.size() != graph.expanded.outputs.size()) {
    fail("{}: got {} output(s), but the epilogue has {}. Pass one for each.", graph.name, arguments.outputs.size(),
         graph.expanded.outputs.size());
  }
  for (int i = 0; i < std::ssize(arguments.outputs); ++i) {
    const TensorView& output = arguments.outputs[i];
    const int slot = Slot::first_output + i;
    check_tensor(graph, slot, output, arguments.a.values().device);
    if (output.shape != shapes.output_shape(i)) {
      fail("{}: {} is {}, but the result is {}. Pass a tensor of that shape.", graph.name, slot_name(graph, slot),
           to_string(output.shape), to_string(shapes.output_shape(i)));
    }
    if (size_of(output.dtype) > 4) {
      fail<InvalidType>(
          "{}: {} is {}, but epilogues compute in 32 bits. Use bfloat16, float16, float32, int32 or bool.", graph.name,
          slot_name(graph, slot), to_string(output.dtype));
    }
    if (overlaps_itself(output)) {
      fail("{}: {} is {} with strides {}, so some of its elements share memory. Pass a tensor that is not expanded.",
           graph.name, slot_name(graph, slot), to_string(output.shape), to_string(output.strides));
    }
  }
}

std::string slot_name(const Graph& graph, int slot) {
  if (slot < Slot::first_input) return slot == Slot::a ? "'a'" : "'b'";
  if (slot < Slot::first_output) return fmt::format("'{}'", graph.inputs[slot - Slot::first_input]);
  return graph.expanded.outputs.size() == 1 ? "'out'" : fmt::format("'out[{}]'", slot - Slot::first_output);
}

}  // namespace gemmsmith::problem

std::vector<gemmsmith::OutputSpec> gemmsmith::infer_outputs(const Epilogue& epilogue, const Arguments& arguments) {
  const epilogue::NodeList& list = epilogue.graph().expanded;
  const problem::Shapes shapes = problem::infer_shapes(epilogue.graph(), arguments);
  std::vector<OutputSpec> specs;
  for (int i = 0; i < std::ssize(list.outputs); ++i) {
    const epilogue::Operation& last = list.nodes[list.outputs[i]].operation;
    const bool is_cast = last.kind == epilogue::Operation::Kind::cast;
    specs.push_back({shapes.output_shape(i), is_cast ? last.dtype : arguments.a.values().dtype});
  }
  return specs;
}
