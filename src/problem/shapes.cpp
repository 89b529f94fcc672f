#include "problem/shapes.hpp"

#include <algorithm>
#include <bit>
#include <cmath>

#include "core/arithmetic.hpp"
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

/// The axes of B, both parts together if it is a concat.
Axes joined_axes(const Graph& graph, const Arguments& arguments, const Shapes& shapes) {
  if (arguments.a.continuation() != nullptr)
    fail("{}: 'a' is a concat, but only 'b' may be one. Join it first.", graph.name);
  const TensorView& first = arguments.b.values();
  Axes axes = shapes.axes_of_b(first);
  if (arguments.b.continuation() == nullptr) return axes;
  const auto& [second, given_axis] = *arguments.b.continuation();
  check_tensor(graph, Slot::rest_of_b, second, first.device);
  const int axis = given_axis < 0 ? given_axis : given_axis - first.shape.size();
  if (first.shape.size() < 2 || (axis != -1 && axis != -2)) {
    fail("{}: 'b' is a concat of {} along axis {}, but it must join matrices along one of their last two axes.",
         graph.name, to_string(first.shape), given_axis);
  }
  if (second.dtype != first.dtype) {
    fail<InvalidType>("{}: 'b' is a concat of {} and {}, but its parts must have one type. Convert one.", graph.name,
                      to_string(first.dtype), to_string(second.dtype));
  }
  Dims expected = first.shape;
  if (second.shape.size() == expected.size()) expected[axis] = second.shape[axis];
  if (second.shape != expected || first.shape[axis] + expected[axis] > INT32_MAX) {
    fail(
        "{}: 'b' is a concat of {} and {} along axis {}, but they must agree on every other axis, and stay below 2^31.",
        graph.name, to_string(first.shape), to_string(second.shape), given_axis);
  }
  (axis == -1 ? axes.columns : axes.rows) += second.shape[axis];
  return axes;
}

Shapes::Reduction reduced_axes(const Graph& graph, const epilogue::Operation& operation, int rank) {
  if (operation.axes.empty()) return {(1U << rank) - 1, operation.keepdims};
  unsigned axes = 0;
  for (const int axis : operation.axes) {
    const unsigned bit = axis >= -rank && axis < rank ? 1U << (axis < 0 ? axis + rank : axis) : 0;
    if (bit == 0 || (axes & bit) != 0) {
      fail("{}: a reduction's 'axis' has {}, but the result has {} axes, and each may be named once.", graph.name, axis,
           rank);
    }
    axes |= bit;
  }
  return {axes, operation.keepdims};
}

void check_initial(const Graph& graph, int input, const TensorView& tensor, const Dims& shape) {
  for (int axis = -tensor.shape.size(); axis < 0; ++axis) {
    if (-axis <= shape.size() && (tensor.shape[axis] == 1 || tensor.shape[axis] == shape[axis])) continue;
    fail("{}: '{}' is {}, but as a reduction's 'initial' it must broadcast to the reduced shape, {}.", graph.name,
         graph.inputs[input], to_string(tensor.shape), to_string(shape));
  }
}

void check_seed(const Graph& graph, int input, const Input& seed) {
  const TensorView* tensor = seed.tensor();
  if (tensor != nullptr ? epilogue::type_of(tensor->dtype) != epilogue::Type::integer : seed.real() != nullptr) {
    fail<InvalidType>("{}: '{}' is {}, but a seed is an integer, or a tensor of int32 or int64.", graph.name,
                      graph.inputs[input], tensor != nullptr ? to_string(tensor->dtype) : "a float");
  }
  if (tensor != nullptr && element_count(tensor->shape) != 1) {
    fail("{}: '{}' is {}, but a seed has one element.", graph.name, graph.inputs[input], to_string(tensor->shape));
  }
}

/// Reductions, and the inputs that are not read position by position.
void check_special_nodes(const Graph& graph, const Arguments& arguments, Shapes& shapes) {
  using Kind = epilogue::Operation::Kind;
  const epilogue::NodeList& list = graph.expanded;
  const auto second_input = [&](const epilogue::Node& node) {
    return node.operands.size() > 1 ? list.nodes[node.operands[1]].input : -1;
  };
  for (const epilogue::Node& node : list.nodes) {
    const int seed = node.operation.kind == Kind::cast ? second_input(node) : -1;
    if (seed >= 0) check_seed(graph, seed, arguments.inputs[seed]);
  }
  for (int output = 0; output < std::ssize(list.outputs); ++output) {
    const epilogue::Node& node = list.nodes[list.outputs[output]];
    if (node.operation.kind != Kind::reduce) continue;
    shapes.reductions[output] = reduced_axes(graph, node.operation, shapes.rank());
    const int initial = second_input(node);
    if (initial < 0 || arguments.inputs[initial].tensor() == nullptr) continue;
    check_initial(graph, initial, *arguments.inputs[initial].tensor(), shapes.output_shape(output));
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
  const auto [axes, keepdims] = reductions[output];
  if (axes == 0) return shape;
  Dims reduced;
  for (int axis = 0; axis < shape.size(); ++axis) {
    const bool is_reduced = (axes >> axis & 1) != 0;
    if (keepdims || !is_reduced) reduced.push_back(is_reduced ? 1 : shape[axis]);
  }
  return reduced;
}

TensorView Shapes::with_reduced_axes(const TensorView& tensor, int output) const {
  const auto [axes, keepdims] = reductions[output];
  if (keepdims) return tensor;
  TensorView result(tensor.data, tensor.dtype, {}, tensor.device);
  int own = tensor.shape.size() - (rank() - std::popcount(axes));
  for (int axis = 0; axis < rank(); ++axis) {
    const bool has_axis = (axes >> axis & 1) == 0 && own++ >= 0;
    result.shape.push_back(has_axis ? tensor.shape[own - 1] : 1);
    result.strides.push_back(has_axis ? tensor.strides[own - 1] : 0);
  }
  return result;
}

Shapes infer_shapes(const Graph& graph, const Arguments& arguments) {
  const TensorView& a = arguments.a.values();
  const TensorView& b = arguments.b.values();
  check_operands(graph, a, b);
  Shapes shapes;
  shapes.has_rows = a.shape.size() > 1;
  shapes.has_columns = b.shape.size() > 1;
  const Axes left = shapes.axes_of_a(a);
  const Axes right = joined_axes(graph, arguments, shapes);
  if (left.columns != right.rows) {
    fail("{}: 'a' is {} and 'b' is {}, but a's columns must equal b's rows.{}", graph.name, to_string(a.shape),
         arguments.b.continuation() == nullptr ? to_string(b.shape) : fmt::format("a concat of {} rows", right.rows),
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
  check_special_nodes(graph, arguments, shapes);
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
    const epilogue::Node& last = graph.expanded.nodes[graph.expanded.outputs[i]];
    const bool is_stochastic = last.operation.kind == epilogue::Operation::Kind::cast && last.operands.size() > 1;
    if (is_stochastic && size_of(output.dtype) == 2 && output.dtype != last.operation.dtype) {
      fail<InvalidType>("{}: {} is {}, which would undo a stochastic rounding to {}. Give both one type.", graph.name,
                        slot_name(graph, slot), to_string(output.dtype), to_string(last.operation.dtype));
    }
    if (overlaps_itself(output)) {
      fail("{}: {} is {} with strides {}, so some of its elements share memory. Pass a tensor that is not expanded.",
           graph.name, slot_name(graph, slot), to_string(output.shape), to_string(output.strides));
    }
  }
}

std::string slot_name(const Graph& graph, int slot) {
  if (slot < Slot::first_input) return slot == Slot::a ? "'a'" : slot == Slot::b ? "'b'" : "the second part of 'b'";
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
    const bool has_type =
        last.kind == epilogue::Operation::Kind::cast || last.kind == epilogue::Operation::Kind::reduce;
    specs.push_back({shapes.output_shape(i), has_type ? last.dtype : arguments.a.values().dtype});
  }
  return specs;
}
