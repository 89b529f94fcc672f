#include "gradient/product.hpp"

#include <algorithm>

#include "gradient/operands.hpp"
#include "gradient/reductions.hpp"

namespace gemmsmith::gradient {
namespace {

/// Whether an input has all the ragged rows for each group. Its gradient is then no sum over a group.
bool has_all_rows(const Arguments& arguments, const Input& input) {
  return arguments.offsets && input.is_per_group() && input.tensor()->shape.size() == 3 &&
         input.tensor()->shape[1] != 1;
}

/// A matrix for each group, which has that group's rows of `value` and zeros for the others.
void in_own_group(work::Builder& builder, const TensorView& value, const TensorView& offsets,
                  const TensorView& target) {
  const auto bound = [&](int first) { return permuted(sliced(offsets, 0, first, target.shape[0]), {0, -1, -1}); };
  builder.map("where((first <= row()) & (row() < end), x, 0.0)", {bound(0), bound(1), value},
              builder.place_for(target, target.shape));
}

/// The shape of an input as `differentiate` takes it. An axis that is 1 in the result too does not broadcast.
Dims sketch_of(const Positions& positions, const Input& input) {
  if (input.is_per_group()) return without_axis(*input.tensor(), 0).shape;
  if (input.tensor()->shape.empty()) return {};
  Dims shape = with_rank(positions.as_matrix(*input.tensor()), positions.shape.size()).shape;
  for (int axis = 0; axis < shape.size() - 1; ++axis) {
    if (positions.shape[axis] == 1) shape[axis] = 2;
  }
  return shape;
}

}  // namespace

bool is_differentiable(const Epilogue& epilogue, int output, DType dtype) {
  const epilogue::Operation& last = epilogue.graph().outputs[output].expression().operation;
  return gemmsmith::is_differentiable(dtype) && last.kind != epilogue::Operation::Kind::quantize;
}

ProductDerivative::ProductDerivative(const work::ProductCall& call, Targets targets)
    : arguments_(call.arguments),
      targets_(std::move(targets)),
      shapes_(problem::infer_shapes(call.epilogue.graph(), call.arguments)) {
  const DType a = arguments_.a.values().dtype, b = arguments_.b.values().dtype;
  gradient_type_ = size_of(a) > 1 ? a : size_of(b) > 1 ? b : DType::bfloat16;
  const bool is_integer =
      a == DType::int8 && b == DType::int8 && !arguments_.a.quantized() && !arguments_.b.quantized();
  const Positions positions(shapes_, arguments_);
  request_ = {.n = shapes_.widths.n,
              .rank = positions.shape.size(),
              .wanted = {has_any(targets_.a) || has_any(targets_.b)},
              .gradient_type = is_integer ? DType::float32 : gradient_type_};
  for (int i = 0; const Input& input : arguments_.inputs) {
    const bool is_read = input.tensor() != nullptr && call.epilogue.reads_elementwise(i);
    request_.input_shapes.push_back(is_read ? sketch_of(positions, input) : Dims());
    request_.per_group.push_back(is_read && input.is_per_group() && !has_all_rows(arguments_, input));
    request_.wanted.push_back(targets_.inputs[i++].has_value());
  }
  for (int i = 0; const TensorView& output : arguments_.outputs) {
    request_.has_cotangent.push_back(is_differentiable(call.epilogue, i++, output.dtype));
    request_.output_types.push_back(output.dtype);
  }
  request_.reusable = request_.has_cotangent;
  forward_ = epilogue::differentiate(call.epilogue, request_);
  // Sums of plain int8 are saved in their own type, of 32 bits.
  if (is_integer) forward_.saved_type = infer_outputs(forward(), arguments_).back().dtype;
}

void ProductDerivative::backward(work::Builder& builder, const std::vector<TensorView>& outputs,
                                 Tensors cotangents) const {
  epilogue::GradientRequest request = request_;
  request.has_cotangent.clear(), request.reusable.clear(), request.output_types.clear();
  bool is_wide = false;
  for (int i = 0; i < std::ssize(outputs); ++i) {
    if (!is_differentiable(forward(), i, outputs[i].dtype)) cotangents[i].reset();
    is_wide = is_wide || (cotangents[i] && cotangents[i]->dtype != DType::float16);
    request.has_cotangent.push_back(cotangents[i].has_value());
    request.reusable.push_back(forward_.saved == i);
    request.output_types.push_back(forward_.saved == i && size_of(outputs[i].dtype) == 4 ? DType::float32
                                                                                         : outputs[i].dtype);
  }
  const epilogue::Gradient derivative = epilogue::differentiate(forward(), request);
  const Positions positions(shapes_, arguments_);

  // What the passes may read, in their order.
  std::vector<Input> known = arguments_.inputs;
  for (Input& input : known) {
    if (input.tensor() != nullptr && !input.is_per_group()) input = positions.as_matrix(*input.tensor());
  }
  if (derivative.saved) known.emplace_back(positions.as_matrix(outputs[*derivative.saved]));
  spread_reductions(builder, positions, derivative, known, arguments_.inputs, targets_.inputs, cotangents);
  for (const std::optional<TensorView>& cotangent : cotangents) {
    if (cotangent) known.emplace_back(*cotangent);
  }

  std::optional<TensorView> dz;
  std::vector<std::pair<TensorView, TensorView>> by_group;
  const auto place = [&](std::size_t source, const Dims& shape) {
    if (source == 0) {
      const bool is_half = gradient_type_ == DType::float16;
      return *(dz = builder.empty(!is_half  ? gradient_type_
                                  : is_wide ? DType::float32
                                            : derivative.product_gradient_type,
                                  shape));
    }
    const TensorView& target = targets_.inputs[source - 1].value();
    if (!has_all_rows(arguments_, arguments_.inputs[source - 1])) return builder.place_for(target, shape);
    return by_group.emplace_back(builder.empty(DType::float32, shape), target).first;
  };
  if (derivative.backward) {
    std::vector<std::size_t> sources;
    for (std::size_t i = 0; i < derivative.gradients.size(); ++i) {
      if (derivative.gradients[i].output) sources.push_back(i);
    }
    positions.run(builder, *derivative.backward, known,
                  [&](int i, const Dims& shape) { return place(sources[i], shape); });
  }
  for (std::size_t source = 0; source < derivative.gradients.size(); ++source) {
    const std::optional<int> output = derivative.gradients[source].cotangent;
    if (!output) continue;
    const TensorView& cotangent = cotangents[*output].value();
    if (source == 0) {
      dz = cotangent;  // The operands' gradients read only its live rows.
    } else if (arguments_.offsets) {
      builder.map("x", {cotangent}, place(source, cotangent.shape), {arguments_.offsets});
    } else {
      builder.contribute(targets_.inputs[source - 1].value(), cotangent);
    }
  }
  for (const auto& [value, target] : by_group) in_own_group(builder, value, arguments_.offsets.value(), target);
  if (dz)
    of_operands(builder, arguments_, narrowed(builder, *dz, gradient_type_, arguments_.offsets), targets_.a,
                targets_.b);
}

}  // namespace gemmsmith::gradient
