#include "problem/shapes.hpp"

#include <algorithm>
#include <bit>

#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "problem/operand_checks.hpp"
#include "problem/ragged.hpp"
#include "problem/scales.hpp"
#include "problem/sparse_checks.hpp"
#include "problem/tensor_checks.hpp"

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

TensorView with_shape(TensorView tensor, const Dims& shape) {
  tensor.shape = shape;
  return tensor;
}

/// The values of an operand's first part, with their real shape.
TensorView operand_view(const Operand& operand) { return with_shape(operand.values(), operand.shape()); }

/// The axes of the operand in `slot`, all its parts together if it is a concat.
Axes joined_axes(const Graph& graph, const Arguments& arguments, const Shapes& shapes, int slot) {
  const bool is_a = slot == Slot::a;
  const Operand& operand = is_a ? arguments.a : arguments.b;
  const TensorView first = operand_view(operand);
  Axes axes = is_a ? shapes.axes_of_a(first) : shapes.axes_of_b(first);
  if (operand.continuation() == nullptr) return axes;
  const std::string name = slot_name(graph, arguments, slot);
  const int given_axis = operand.continuation()->axis;
  const int axis = given_axis < 0 ? given_axis : given_axis - first.shape.size();
  if (first.shape.size() < 2 || (axis != -1 && (is_a || axis != -2))) {
    fail("{}: {} is a concat of {} along axis {}, but it must join matrices along {}.", graph.name, name,
         to_string(first.shape), given_axis, is_a ? "K, their last axis" : "one of their last two axes");
  }
  if (is_a && (operand.quantized() != nullptr || operand.sparse() != nullptr)) {
    fail<InvalidType>("{}: 'a' is a concat of quantized or sparse parts, but they must be plain. Join them first.",
                      graph.name);
  }
  std::int64_t& joined = axis == -1 ? axes.columns : axes.rows;
  for (const Operand::Continuation* part = operand.continuation(); part != nullptr; part = part->next.get()) {
    const TensorView other = with_shape(part->values, part->shape());
    check_tensor(graph.name, (part == operand.continuation() ? "the second part of " : "a later part of ") + name,
                 other, first.device);
    if (other.dtype != first.dtype) {
      fail<InvalidType>("{}: {} is a concat of {} and {}, but its parts must have one type. Convert one.", graph.name,
                        name, to_string(first.dtype), to_string(other.dtype));
    }
    Dims expected = first.shape;
    if (other.shape.size() == expected.size()) expected[axis] = other.shape[axis];
    joined += expected[axis];
    if (other.shape != expected || joined > INT32_MAX) {
      fail(
          "{}: {} is a concat of {} and {} along axis {}, but they must agree on every other axis, and stay below "
          "2^31.",
          graph.name, name, to_string(first.shape), to_string(other.shape), given_axis);
    }
  }
  return axes;
}

unsigned named_axes(const Graph& graph, const epilogue::Operation& operation, int rank) {
  if (operation.axes.empty()) return (1U << rank) - 1;
  unsigned axes = 0;
  for (const int axis : operation.axes) {
    const unsigned bit = axis >= -rank && axis < rank ? 1U << (axis < 0 ? axis + rank : axis) : 0;
    if (bit == 0 || (axes & bit) != 0) {
      fail("{}: a reduction's 'axis' has {}, but {} has {} axes, and each may be named once.", graph.name, axis,
           operation.per_group ? "a group's result" : "the result", rank);
    }
    axes |= bit;
  }
  return axes;
}

Shapes::Reduction reduced_axes(const Graph& graph, const epilogue::Operation& operation, const Shapes& shapes) {
  const bool ragged_rows = shapes.ragged == Groups::Axis::rows;
  if (operation.per_group && !shapes.ragged) {
    fail("{}: a reduction is per_group, but the product has no groups. Pass 'offsets' or 'k_offsets'.", graph.name);
  }
  const int unnamed = ragged_rows || operation.per_group ? 1 : 0;
  const unsigned axes = named_axes(graph, operation, shapes.rank() - unnamed) << unnamed;
  if (operation.per_group && ragged_rows && (axes & 2) == 0) {
    fail(
        "{}: a per_group reduction has the 'axis' {}, but with 'offsets' it must reduce the rows, which are axis 0. "
        "For a result per row, leave out per_group.",
        graph.name, operation.axes.front());
  }
  const unsigned groups = ragged_rows && !operation.per_group ? 1 : 0;
  return {axes | groups, (operation.keepdims ? 0 : axes) | groups};
}

void check_initial(const Graph& graph, int input, const Input& initial, const Shapes& shapes, int output) {
  const Dims shape = shapes.output_shape(output);
  if (initial.is_per_group() && shapes.reduces(output, 0)) {
    fail("{}: '{}' is per_group, but it is the 'initial' of a reduction that is not. Pass a plain tensor.", graph.name,
         graph.inputs[input]);
  }
  const Dims own = broadcastable(initial, shape.size()).shape;
  for (int axis = -own.size(); axis < 0; ++axis) {
    if (-axis <= shape.size() && (own[axis] == 1 || own[axis] == shape[axis])) continue;
    fail("{}: '{}' is {}, but as a reduction's 'initial' it must broadcast to the reduced shape, {}.", graph.name,
         graph.inputs[input], to_string(initial.tensor()->shape), to_string(shape));
  }
}

void check_seed(const Graph& graph, int input, const Input& seed) {
  const TensorView* tensor = seed.tensor();
  if (tensor != nullptr ? tensor->dtype != DType::int32 && tensor->dtype != DType::int64 : seed.real() != nullptr) {
    fail<InvalidType>("{}: '{}' is {}, but a seed is an integer, or a tensor of int32 or int64.", graph.name,
                      graph.inputs[input], tensor != nullptr ? to_string(tensor->dtype) : "a float");
  }
  if (tensor != nullptr && element_count(tensor->shape) != 1) {
    fail("{}: '{}' is {}, but a seed has one element.", graph.name, graph.inputs[input], to_string(tensor->shape));
  }
}

void check_block_scales(const Graph& graph, int input, const Input& scales, const Block& block, const Shapes& shapes,
                        int output) {
  const std::string name = fmt::format("'{}'", graph.inputs[input]);
  if (scales.tensor() == nullptr) {
    fail<InvalidType>(
        "{}: {} is a number, but as the 'scale' of a quantize with a 'block' it must be a tensor. Leave 'block' out.",
        graph.name, name);
  }
  if (!shapes.has_rows || !shapes.has_columns) {
    fail("{}: {} has a scale per block, but an operand is a vector, so the result is no matrix. Give it a second axis.",
         graph.name, name);
  }
  check_cover(graph.name, name, broadcastable(scales, shapes.rank()).shape, shapes.output_shape(output), block,
              scales.is_per_group() ? std::optional(shapes.batch[0]) : std::nullopt);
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
    if (shapes.ragged == Groups::Axis::rows) shapes.reductions[output] = {1, 1};
    if (const std::optional<Block> block = node.operation.block(); block && second_input(node) >= 0) {
      check_block_scales(graph, second_input(node), arguments.inputs[second_input(node)], *block, shapes, output);
    }
    if (node.operation.kind != Kind::reduce) continue;
    shapes.reductions[output] = reduced_axes(graph, node.operation, shapes);
    const int initial = second_input(node);
    if (initial < 0 || arguments.inputs[initial].tensor() == nullptr) continue;
    check_initial(graph, initial, arguments.inputs[initial], shapes, output);
  }
}

void broadcast_batch(const Graph& graph, std::string_view name, const TensorView& tensor, const Dims& own,
                     Dims& batch) {
  Dims result;
  for (int axis = -std::max(own.size(), batch.size()); axis < 0; ++axis) {
    const std::int64_t ours = -axis <= own.size() ? own[axis] : 1;
    const std::int64_t theirs = -axis <= batch.size() ? batch[axis] : 1;
    if (ours != theirs && ours != 1 && theirs != 1) {
      fail("{}: {} is {}, but its batch axes {} do not broadcast against {}. Each must be equal or 1.", graph.name,
           name, to_string(tensor.shape), to_string(own), to_string(batch));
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
    const Input& input = arguments.inputs[i];
    const std::string name = slot_name(graph, arguments, Slot::first_input + i);
    check_tensor(graph.name, name, *tensor, arguments.a.values().device);
    if (epilogue::is_only_storage(tensor->dtype)) {
      fail<InvalidType>(
          "{}: {} is {}, but only the parts of an MX tensor may be. Convert it to a float type, int32 or bool.",
          graph.name, name, to_string(tensor->dtype));
    }
    if (input.is_per_group()) check_per_group(graph.name, graph.inputs[i], *tensor, shapes);
    if (!graph.input_is_used[i]) continue;
    if (shapes.ragged) check_ragged_input(graph.name, graph.inputs[i], input, shapes);
    const Axes axes = shapes.axes_of(broadcastable(input, shapes.rank()));
    if (axes.rows != 1 && axes.rows != shapes.m) {
      fail("{}: '{}' is {}, but the product has {} rows. An input must have as many, or 1.", graph.name,
           graph.inputs[i], to_string(tensor->shape), shapes.m);
    }
    broadcast_batch(graph, name, *tensor, axes.batch, shapes.batch);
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
  const auto [axes, dropped] = reductions[output];
  if (axes == 0) return shape;
  Dims reduced;
  for (int axis = 0; axis < shape.size(); ++axis) {
    if ((dropped >> axis & 1) == 0) reduced.push_back(reduces(output, axis) ? 1 : shape[axis]);
  }
  return reduced;
}

TensorView Shapes::with_reduced_axes(const TensorView& tensor, int output) const {
  const unsigned dropped = reductions[output].dropped;
  if (dropped == 0) return tensor;
  TensorView result(tensor.data, tensor.dtype, {}, tensor.device);
  int own = tensor.shape.size() - (rank() - std::popcount(dropped));
  for (int axis = 0; axis < rank(); ++axis) {
    const bool has_axis = (dropped >> axis & 1) == 0 && own++ >= 0;
    result.shape.push_back(has_axis ? tensor.shape[own - 1] : 1);
    result.strides.push_back(has_axis ? tensor.strides[own - 1] : 0);
  }
  return result;
}

Shapes infer_shapes(const Graph& graph, const Arguments& arguments) {
  if (graph.has_passes) {
    fail(
        "{}: the epilogue uses the result of a reduction again, or has argmax, heads or parts, so it takes several "
        "passes, but here it must be one. Give it a call of its own: a fused function, or a recipe of the kind "
        "'product'.",
        graph.name);
  }
  check_operands(graph.name, arguments.a, arguments.b);
  check_sparse_operands(graph, arguments);
  const TensorView a = operand_view(arguments.a);
  const TensorView b = operand_view(arguments.b);
  Shapes shapes;
  shapes.has_rows = a.shape.size() > 1;
  shapes.has_columns = b.shape.size() > 1;
  check_ragged(graph.name, arguments, shapes);
  Axes left = joined_axes(graph, arguments, shapes, Slot::a);
  if (arguments.gather) (arguments.k_offsets ? left.columns : left.rows) = arguments.gather->shape[0];
  const Axes right = joined_axes(graph, arguments, shapes, Slot::b);
  if (left.columns != right.rows) {
    fail("{}: 'a' is {}{} and 'b' is {}, but a's columns must equal b's rows.{}", graph.name,
         arguments.a.continuation() == nullptr ? to_string(a.shape)
                                               : fmt::format("a concat of {} columns", left.columns),
         arguments.gather && arguments.k_offsets ? fmt::format(", of which 'gather' picks {} columns,", left.columns)
                                                 : "",
         arguments.b.continuation() == nullptr ? to_string(b.shape) : fmt::format("a concat of {} rows", right.rows),
         left.columns == right.columns ? " If b is a linear layer's weight, pass its transpose." : "");
  }
  shapes.m = left.rows;
  shapes.k = left.columns;
  check_narrow_operands(graph, arguments, shapes);
  if (!shapes.ragged) shapes.batch = left.batch;
  broadcast_batch(graph, "'b'", b, right.batch, shapes.batch);
  shapes.widths = epilogue::infer_widths(graph, right.columns, check_inputs(graph, arguments, shapes));
  const auto is_plain = [](epilogue::Quarters width) { return width == epilogue::product_width; };
  if (!shapes.has_columns && !std::ranges::all_of(shapes.widths.outputs, is_plain)) {
    fail("{}: 'b' is {}, so the result has no columns to join. Give b the shape (K, 1).", graph.name,
         to_string(b.shape));
  }
  check_special_nodes(graph, arguments, shapes);
  return shapes;
}

std::string slot_name(const Graph& graph, const Arguments& arguments, int slot) {
  if (slot == Slot::offsets) return arguments.k_offsets ? "'k_offsets'" : "'offsets'";
  if (slot == Slot::gather) return "'gather'";
  if (slot == Slot::rest_of_a) return "the second part of 'a'";
  if (slot >= Slot::scales && slot < Slot::first_input) {
    constexpr std::string_view kinds[] = {"scales", "zero_point", "positions", "global_scale"};
    constexpr int parts = Slot::zero_point - Slot::scales;
    return fmt::format("the {} of {}", kinds[(slot - Slot::scales) / parts],
                       slot_name(graph, arguments, (slot - Slot::scales) % parts));
  }
  if (slot < Slot::first_input) return slot == Slot::a ? "'a'" : slot == Slot::b ? "'b'" : "the second part of 'b'";
  if (slot < Slot::first_output) return '\'' + graph.inputs[slot - Slot::first_input] + '\'';
  return graph.expanded.outputs.size() == 1 ? "'out'" : fmt::format("'out[{}]'", slot - Slot::first_output);
}

}  // namespace gemmsmith::problem
