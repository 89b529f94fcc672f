// Turns a call into a `Product`.

#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "epilogue/lower.hpp"
#include "problem/operand_scales.hpp"
#include "problem/operands.hpp"
#include "problem/outputs.hpp"
#include "problem/picks.hpp"
#include "problem/positions.hpp"
#include "problem/problem_list.hpp"
#include "problem/quantized_outputs.hpp"
#include "problem/ragged.hpp"
#include "problem/reuse.hpp"
#include "problem/scales.hpp"
#include "problem/shapes.hpp"
#include "problem/tensor_checks.hpp"
#include "problem/validated.hpp"

namespace gemmsmith {
namespace problem {
namespace {

using epilogue::Port;

void check_batch_invariant(const epilogue::Graph& graph, const Arguments& arguments) {
  if (arguments.k_offsets) {
    fail("{}: 'batch_invariant' is true, but with 'k_offsets' the batch is what is summed over. Leave it out.",
         graph.name);
  }
  for (const epilogue::Node& node : graph.expanded.nodes) {
    if (node.operation.kind != epilogue::Operation::Kind::cast || node.operands.size() == 1) continue;
    fail(
        "{}: 'batch_invariant' is true, but the epilogue has a stochastic rounding, which depends on a row's position. "
        "Round to nearest, or leave 'batch_invariant' out.",
        graph.name);
  }
}

epilogue::CallTypes types_of(const Arguments& arguments, const Shapes& shapes, const Options& options,
                             const OperandPorts& ports) {
  epilogue::CallTypes types{input_types(arguments), {}, options.precision, ports.corrections};
  for (int i = 0; i < std::ssize(arguments.outputs); ++i) {
    types.outputs.push_back({arguments.outputs[i].dtype, shapes.reduces_columns(i)});
  }
  return types;
}

/// The matrices behind the ports of one call.
class PortMatrices {
 public:
  PortMatrices(const Arguments& arguments, const Shapes& shapes, const Product& product, const OperandPorts& operands)
      : arguments_(arguments), shapes_(shapes), product_(product), operands_(operands) {}

  Matrix input(const Port& port) const {
    if (port.role == Port::Role::row_counter) return row_counter();
    if (port.argument < 0) return operands_.matrix_of(port);
    if (port.block) return block_scales(port);
    TensorView tensor = tensor_of(port, shapes_.rank());
    // A seed has one element, in any number of axes.
    if (port.role != Port::Role::elements && element_count(tensor.shape) == 1)
      tensor = TensorView(nullptr, port.dtype, {});
    return as_read_by(port, of(tensor, Slot::first_input + port.argument, port));
  }

  Matrix output(const Port& port) const {
    return of(shapes_.with_reduced_axes(arguments_.outputs[port.argument], port.argument),
              Slot::first_output + port.argument, port);
  }

  Matrix initial(const epilogue::Store& store) const {
    if (!store.initial) return of(TensorView(), Slot::a, store.port);
    const int rank = arguments_.outputs[store.port.argument].shape.size();
    return of(shapes_.with_reduced_axes(tensor_of(*store.initial, rank), store.port.argument),
              Slot::first_input + store.initial->argument, store.port);
  }

 private:
  TensorView tensor_of(const Port& port, int rank) const {
    const Input& input = arguments_.inputs[port.argument];
    return input.tensor() != nullptr ? broadcastable(input, rank) : TensorView(nullptr, port.dtype, {});
  }

  Matrix of(const TensorView& tensor, int slot, const Port& port) const {
    return port_matrix(matrix_of(tensor, slot, shapes_.axes_of(tensor), shapes_.batch), port, product_);
  }

  Matrix block_scales(const Port& port) const {
    const TensorView scales = tensor_of(port, shapes_.rank());
    return port_matrix(scales_matrix(scales, Slot::first_input + port.argument, {}, port.block, shapes_.batch), port,
                       product_);
  }

  Matrix row_counter() const {
    Dims shape = shapes_.batch;
    shape.push_back(shapes_.m);
    const TensorView rows(nullptr, DType::int32, shape);
    Matrix matrix{Slot::a, 0, DType::int32, shapes_.m, product_.width, shapes_.m > 1 ? 1 : 0};
    for (int axis = 0; axis < shapes_.batch.size(); ++axis) matrix.batch_strides.push_back(rows.strides[axis]);
    if (shapes_.ragged == Groups::Axis::rows) matrix.batch_strides = {0};
    return matrix;
  }

  const Arguments& arguments_;
  const Shapes& shapes_;
  const Product& product_;
  const OperandPorts& operands_;
};

Product with_sizes(const Shapes& shapes, const epilogue::LaneAssignment& lanes) {
  Product product;
  product.batch = shapes.batch;
  product.rows = shapes.m;
  product.width = shapes.widths.n / lanes.acc_lanes;
  product.epilogue.acc_lanes = lanes.acc_lanes;
  product.epilogue.acc_interleaved = lanes.acc_interleaved;
  return product;
}

void place_epilogue(Product& product, const Arguments& arguments, const Shapes& shapes, const OperandPorts& operands,
                    epilogue::Program program) {
  std::erase_if(program.stores, [&](const epilogue::Store& store) {
    return element_count(arguments.outputs[store.port.argument].shape) == 0;
  });
  const PortMatrices matrices(arguments, shapes, product, operands);
  for (const Port& port : program.inputs) product.inputs.push_back(matrices.input(port));
  for (const epilogue::Store& store : program.stores) {
    product.outputs.push_back(matrices.output(store.port));
    product.initials.push_back(matrices.initial(store));
  }
  product.epilogue = std::move(program);
}

/// Has the product read a copy of its offsets, which the check makes.
OffsetsCheck place_check(Product& product, const Shapes& shapes) {
  Groups& groups = product.groups.value();
  const OffsetsCheck check{groups.offsets, rules_for(groups, shapes.sums_type == epilogue::Type::integer),
                           product.reserve(4 * groups.offsets.rows)};
  Matrix& copy = groups.offsets;
  copy.slot = Slot::workspace;
  copy.offset = check.copy;
  copy.dtype = DType::int32;
  copy.row_stride = 1;
  copy.slot_aligned = true;
  return check;
}

/// Says what strides cannot, since there may be a single row: which stores keep the rows, unused ones included.
void mark_ragged_stores(Product& product, const Shapes& shapes, const Options& options) {
  for (std::size_t i = 0; i < product.outputs.size(); ++i) {
    epilogue::Store& store = product.epilogue.stores[i];
    store.across_rows = shapes.reduces(store.port.argument, 1);
    product.outputs[i].zero_unused_rows = !store.across_rows && options.zero_unused_rows[store.port.argument];
  }
}

Validated validate_one_pass(const Epilogue& epilogue, const Arguments& arguments, const Options& options) {
  const epilogue::Graph& graph = epilogue.graph();
  check_options(graph.name, options);
  if (options.batch_invariant) check_batch_invariant(graph, arguments);
  const Shapes shapes = infer_shapes(graph, arguments);
  check_two_parts(graph.name, arguments);
  check_outputs(graph, arguments, shapes);
  const epilogue::LaneAssignment lanes = epilogue::assign_lanes(graph, shapes.widths, comes_in_halves(arguments.b));

  Validated validated;
  validated.epilogue = epilogue;
  validated.options = options;
  validated.device = arguments.a.values().device;

  Product product = with_sizes(shapes, lanes);
  product.batch_invariant = options.batch_invariant;
  product.groups = groups_of(arguments, shapes);
  if (product.groups && !options.trusts_offsets) validated.offsets_check = place_check(product, shapes);
  validated.preparations = place_operands(graph.name, product, arguments, shapes);
  place_positions(product, arguments, validated.preparations);
  const OperandPorts ports = place_scales(product, arguments, shapes, validated.preparations);
  for (Preparation& preparation : validated.preparations) preparation.product.workspace_bytes = product.workspace_bytes;
  place_epilogue(product, arguments, shapes, ports,
                 epilogue::lower(graph, shapes.widths, lanes, types_of(arguments, shapes, options, ports)));
  if (arguments.offsets) mark_ragged_stores(product, shapes, options);
  place_quantizations(std::move(product), arguments, shapes, validated);
  return validated;
}

std::shared_ptr<const Validated> validate_call(const Epilogue& epilogue, const Arguments& arguments,
                                               const Options& options, const std::optional<Reuse>& reuse,
                                               const std::optional<TensorView>& picks = {}) {
  auto validated =
      std::make_shared<Validated>(reuse ? validate(*reuse, options) : validate_one_pass(epilogue, arguments, options));
  validated->epilogue = epilogue;
  validated->signature.assign(arguments);
  if (picks) place_picks(*picks, *validated);
  if (is_recording()) validated->entry = Entry(epilogue, arguments, options, picks).line();
  return validated;
}

}  // namespace

Problem of_step(const Epilogue& epilogue, const Arguments& arguments, const Options& options,
                const std::optional<TensorView>& picks) {
  return Problem(validate_call(epilogue, arguments, options, find_reuse(epilogue, arguments), picks));
}

}  // namespace problem

Problem::Problem(const Epilogue& epilogue, const Arguments& arguments, const Options& options)
    : Problem(problem::validate_call(epilogue, arguments, options, std::nullopt)) {}

}  // namespace gemmsmith
