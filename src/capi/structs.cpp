#include "capi/structs.hpp"

#include <algorithm>
#include <iterator>

#include "epilogue/graph.hpp"
#include "work/parts.hpp"

namespace gemmsmith::capi {
namespace {

static_assert(GEMMSMITH_MAX_RANK == Dims::max_rank);

std::optional<Format> to_format(std::int32_t number, const Place& place) {
  if (number < 0 || number > std::ssize(formats))
    place.refuse("is {}, but it must be one of the GEMMSMITH_FORMAT_ constants.", number);
  return number == 0 ? std::nullopt : std::optional(static_cast<Format>(number - 1));
}

/// The meaning of `value`, given those of the constants from 0 on.
template <class T>
T choose(std::int64_t value, std::initializer_list<T> meanings, std::string_view constants, const Place& place) {
  if (value < 0 || value >= std::ssize(meanings)) place.refuse("is {}, but it must be {}.", value, constants);
  return meanings.begin()[value];
}

bool to_flag(std::int64_t value, const Place& place) { return choose(value, {false, true}, "0 or 1", place); }

Device to_device(const gemmsmith_tensor& tensor, const Place& place) {
  const Device::Kind kind = choose(tensor.device, {Device::Kind::cpu, Device::Kind::cuda},
                                   "GEMMSMITH_CPU or GEMMSMITH_CUDA", place.field("device"));
  if (tensor.device_index < 0 || (kind == Device::Kind::cpu && tensor.device_index != 0)) {
    place.field("device_index")
        .refuse("is {}, but GPUs count from 0, and on the CPU it must be 0. Check 'device' too.", tensor.device_index);
  }
  return {kind, tensor.device_index};
}

/// An operand without its `concat`.
Operand to_part(const gemmsmith_operand& operand, const Place& place, bool is_left) {
  const TensorView values = to_tensor(operand.values, place.field("values"));
  const std::optional<TensorView> scales = to_optional_tensor(operand.scales, place.field("scales"));
  const std::optional<TensorView> zero_point = to_optional_tensor(operand.zero_point, place.field("zero_point"));
  std::optional<Block> block;
  if (operand.block_rows != 0 || operand.block_columns != 0) block = Block{operand.block_rows, operand.block_columns};
  if (!scales && (block || zero_point)) {
    place.field("scales").refuse("is null, but a block or a zero point needs scales. Pass them, or leave those zero.");
  }
  const std::optional<TensorView> global = to_optional_tensor(operand.global_scale, place.field("global_scale"));
  const bool fragment_order = to_flag(operand.fragment_order, place.field("fragment_order"));
  if ((global || fragment_order) && (!scales || operand.positions != nullptr)) {
    place.field(global ? "global_scale" : "fragment_order")
        .refuse("is set, but only a dense 4-bit operand with scales has that. Leave it zero.");
  }
  if (operand.positions == nullptr)
    return scales ? Operand(Quantized{values, *scales, block, zero_point, global, fragment_order}) : values;
  if (zero_point) place.field("zero_point").refuse("is set, but a sparse operand has none. Quantize it symmetrically.");
  return Sparse24{values, to_tensor(operand.positions, place.field("positions")), scales, block, is_left};
}

Input to_input(const gemmsmith_input* given, const Place& place) {
  const gemmsmith_input input = read(given, place);
  const std::string_view used = choose<std::string_view>(input.kind, {"tensor", "tensor", "real", "integer"},
                                                         "one of the GEMMSMITH_INPUT_ constants", place.field("kind"));
  for (const auto& [name, is_set] : {std::pair("tensor", input.tensor != nullptr), std::pair("real", input.real != 0),
                                     std::pair("integer", input.integer != 0)}) {
    if (!is_set || name == used) continue;
    place.field(name).refuse("is set, but 'kind' is {}, which reads '{}'. Change 'kind', or leave it zero.", input.kind,
                             used);
  }
  if (input.kind == GEMMSMITH_INPUT_REAL) return input.real;
  if (input.kind == GEMMSMITH_INPUT_INTEGER) return input.integer;
  const TensorView tensor = to_tensor(input.tensor, place.field("tensor"));
  return input.kind == GEMMSMITH_INPUT_PER_GROUP ? per_group(tensor) : tensor;
}

void check_count(std::int32_t count, int most, const Place& place) {
  if (count < 0 || count > most) place.refuse("is {}, but it must be from 0 to {}.", count, most);
}

}  // namespace

DType to_dtype(std::int32_t dtype, const Place& place) {
  if (dtype < 1 || dtype > dtype_count) {
    place.refuse<InvalidType>("is {}, but types are from 1 to {}. Use a constant such as GEMMSMITH_FLOAT32.", dtype,
                              dtype_count);
  }
  return static_cast<DType>(dtype - 1);
}

Pruning to_pruning(std::int32_t pruning, const Place& place) {
  return choose(pruning, {Pruning::refuse, Pruning::by_magnitude}, "one of the GEMMSMITH_PRUNING_ constants", place);
}

Dims to_shape(std::int32_t rank, const std::int64_t* shape, const Place& owner) {
  check_count(rank, Dims::max_rank, owner.field("rank"));
  return rank == 0 ? Dims() : Dims(std::span(&require(shape, owner.field("shape")), rank));
}

TensorView to_tensor(const gemmsmith_tensor* given, const Place& place) {
  const gemmsmith_tensor tensor = read(given, place);
  const DType dtype = to_dtype(tensor.dtype, place.field("dtype"));
  const Dims shape = to_shape(tensor.rank, tensor.shape, place);
  const Device device = to_device(tensor, place);
  if (tensor.strides == nullptr) return {tensor.data, dtype, shape, device};
  return {tensor.data, dtype, shape, Dims(std::span(tensor.strides, tensor.rank)), device};
}

std::optional<TensorView> to_optional_tensor(const gemmsmith_tensor* given, const Place& place) {
  return given == nullptr ? std::nullopt : std::optional(to_tensor(given, place));
}

Operand to_operand(const gemmsmith_operand* given, const Place& place, bool is_left) {
  const gemmsmith_operand operand = read(given, place);
  Operand first = to_part(operand, place, is_left);
  if (operand.concat == nullptr && operand.concat_axis == 0) return first;

  const Place rest_place = place.field("concat");
  const gemmsmith_operand rest = read(operand.concat, rest_place);
  if (operand.concat_axis != -1 && operand.concat_axis != -2) {
    place.field("concat_axis").refuse("is {}, but it must be -1 to join along N, or -2 along K.", operand.concat_axis);
  }
  if (rest.concat != nullptr || rest.concat_axis != 0) {
    rest_place.refuse(
        "has a concat of its own, but an operand has at most two parts here. A gemmsmith_work takes more.");
  }
  const Operand second = to_part(rest, rest_place, is_left);
  if (work::kind_of(first) != work::kind_of(second)) {
    rest_place.refuse("is {} and the first part is {}, but they must be of one kind. Convert one of them.",
                      work::kind_of(second), work::kind_of(first));
  }
  return work::joined({first, second}, static_cast<int>(operand.concat_axis));
}

Operand to_single(const gemmsmith_operand* given, const Place& place) {
  Operand operand = to_operand(given, place);
  if (operand.sparse() == nullptr && operand.continuation() == nullptr) return operand;
  place.refuse("has 'positions' or a 'concat', but this call takes one dense tensor. Pass each part by itself.");
}

Quantized to_quantized(const gemmsmith_operand* given, const Place& place) {
  return require(to_single(given, place).quantized(), place.field("scales"));
}

Scaling to_scaling(std::int32_t scaling, const Place& place) {
  return choose(scaling, {Scaling::fitted, Scaling::power_of_two, Scaling::given},
                "one of the GEMMSMITH_SCALING_ constants", place);
}

Work to_work(const gemmsmith_work_arguments* given, const Place& place) {
  constexpr int most = 1 << 13;
  const gemmsmith_work_arguments arguments = read(given, place);
  const Recipe recipe(&require(arguments.recipe, place.field("recipe")));
  Bundle bundle;
  if (arguments.forms != nullptr) bundle.forms = arguments.forms;
  check_count(arguments.leaf_count, most, place.field("leaf_count"));
  for (int i = 0; i < arguments.leaf_count; ++i) {
    const gemmsmith_input* leaf = (&require(arguments.leaves, place.field("leaves")))[i];
    bundle.leaves.push_back(leaf == nullptr ? Leaf() : to_input(leaf, place.field("leaves", i)));
  }
  Tensors outputs;
  check_count(arguments.output_count, most, place.field("output_count"));
  for (int i = 0; i < arguments.output_count; ++i)
    outputs.push_back(
        to_optional_tensor((&require(arguments.outputs, place.field("outputs")))[i], place.field("outputs", i)));
  return {recipe, std::move(bundle), std::move(outputs)};
}

Arguments to_arguments(const gemmsmith_arguments* given, const Place& place, bool with_outputs) {
  const gemmsmith_arguments arguments = read(given, place);
  Arguments result{.a = to_operand(arguments.a, place.field("a"), /*is_left=*/true),
                   .b = to_operand(arguments.b, place.field("b")),
                   .offsets = to_optional_tensor(arguments.offsets, place.field("offsets")),
                   .k_offsets = to_optional_tensor(arguments.k_offsets, place.field("k_offsets")),
                   .gather = to_optional_tensor(arguments.gather, place.field("gather"))};
  check_count(arguments.input_count, epilogue::max_inputs, place.field("input_count"));
  for (int i = 0; i < arguments.input_count; ++i) {
    require(arguments.inputs, place.field("inputs"));
    result.inputs.push_back(to_input(arguments.inputs[i], place.field("inputs", i)));
  }
  if (!with_outputs) return result;
  check_count(arguments.output_count, epilogue::max_outputs, place.field("output_count"));
  for (int i = 0; i < arguments.output_count; ++i) {
    require(arguments.outputs, place.field("outputs"));
    result.outputs.push_back(to_tensor(arguments.outputs[i], place.field("outputs", i)));
  }
  return result;
}

Options to_options(const gemmsmith_options* given, const Place& place) {
  const gemmsmith_options options = read_or_default(given, place);
  if (options.zero_unused_rows >> epilogue::max_outputs != 0) {
    place.field("zero_unused_rows")
        .refuse("is {:#x}, but there are at most {} outputs. Set only their bits.", options.zero_unused_rows,
                epilogue::max_outputs);
  }
  return {.precision = choose(options.precision, {Precision::standard, Precision::fast, Precision::tf32},
                              "one of the GEMMSMITH_PRECISION_ constants", place.field("precision")),
          .max_sms = options.max_sms == 0 ? std::nullopt : std::optional(options.max_sms),
          .config = options.config == nullptr ? "" : options.config,
          .zero_unused_rows = options.zero_unused_rows,
          .batch_invariant = to_flag(options.batch_invariant, place.field("batch_invariant"))};
}

RouteOptions to_route_options(const gemmsmith_route_options* given, const Place& place) {
  const gemmsmith_route_options options = read_or_default(given, place);
  return {choose(options.softmax, {Softmax::after, Softmax::before, Softmax::none},
                 "one of the GEMMSMITH_SOFTMAX_ constants", place.field("softmax")),
          to_flag(options.renormalize, place.field("renormalize")),
          to_flag(options.sigmoid, place.field("sigmoid")),
          to_optional_tensor(options.bias, place.field("bias")),
          options.groups != 0 ? std::optional(options.groups) : std::nullopt,
          options.top_groups != 0 ? std::optional(options.top_groups) : std::nullopt,
          options.scale != 0 ? options.scale : 1};
}

MoeCall to_moe_call(const gemmsmith_moe_arguments* arguments, const gemmsmith_moe_options* options, const Place& call) {
  const Place in_tensors = call.field("arguments"), in_options = call.field("options");
  const gemmsmith_moe_arguments tensors = read(arguments, in_tensors);
  const gemmsmith_moe_options chosen = read_or_default(options, in_options);
  const Options products = to_options(chosen.products, in_options.field("products"));
  if (!products.config.empty() || products.zero_unused_rows.any()) {
    in_options.field("products")
        .refuse("sets 'config' or 'zero_unused_rows', but a layer has neither. Leave them zero.");
  }
  return {{.x = to_tensor(tensors.x, in_tensors.field("x")),
           .routing = {to_tensor(tensors.ids, in_tensors.field("ids")),
                       to_tensor(tensors.weights, in_tensors.field("weights"))},
           .w_in = to_operand(tensors.w_in, in_tensors.field("w_in")),
           .w_out = to_operand(tensors.w_out, in_tensors.field("w_out")),
           .out = to_tensor(tensors.out, in_tensors.field("out")),
           .residual = to_optional_tensor(tensors.residual, in_tensors.field("residual"))},
          {.activation = chosen.activation == nullptr ? Activation("swiglu") : chosen.activation->activation,
           .gate_layout = choose(chosen.gate_layout, {GateLayout::halves, GateLayout::pairs},
                                 "one of the GEMMSMITH_GATE_ constants", in_options.field("gate_layout")),
           .bias_in = to_optional_tensor(tensors.bias_in, in_tensors.field("bias_in")),
           .bias_out = to_optional_tensor(tensors.bias_out, in_tensors.field("bias_out")),
           .precision = products.precision,
           .max_sms = products.max_sms,
           .quantize_activations = to_format(chosen.quantize_activations, in_options.field("quantize_activations")),
           .batch_invariant = products.batch_invariant}};
}

std::optional<std::span<std::byte>> to_workspace(void* workspace, std::size_t bytes, const Place& call) {
  if (workspace != nullptr) return std::span(static_cast<std::byte*>(workspace), bytes);
  if (bytes == 0) return std::nullopt;
  call.field("workspace").refuse("is null, but 'workspace_bytes' is {}. Pass that memory, or 0 bytes.", bytes);
}

gemmsmith_layout to_layout(const PackedTensor& tensor) {
  gemmsmith_layout layout{};
  layout.dtype = static_cast<std::int32_t>(tensor.dtype) + 1;
  layout.rank = tensor.shape.size();
  std::ranges::copy(tensor.shape, layout.shape);
  std::ranges::copy(tensor.strides, layout.strides);
  layout.bytes = tensor.bytes;
  return layout;
}

}  // namespace gemmsmith::capi
