#include "recipes/layers.hpp"

#include "core/fail.hpp"
#include "epilogue/gradient.hpp"
#include "gemmsmith/gradient.hpp"
#include "gradient/multiply.hpp"

namespace gemmsmith::recipes {

Epilogue layer_epilogue(std::string_view name, std::string_view bias, const Tail& tail) {
  static const auto& none = *new Activation([](const Value& x) { return x; });
  const Activation& activation = tail.activation ? *tail.activation : none;
  std::vector<Value> inputs;
  const Value z = bias.empty() ? acc() : acc() + inputs.emplace_back(input(bias));
  Value result = activation.apply(activation.arguments_in(z, tail.layout));
  if (tail.accumulates) result = result + inputs.emplace_back(input("out"));
  std::vector<Value> outputs = tail.format ? quantize(result, *tail.format, tail.quantizing) : std::vector{result};
  if (tail.keeps_z) outputs.push_back(z);
  return {inputs, outputs, name};
}

void check_weight(const Argument& weight, const Argument& bias) {
  const Dims shape = weight || !bias ? work::shape_of(weight.operand()) : Dims{-1, -1};
  if (shape.size() != 2)
    fail("{} is {}, but must be a matrix of (out_features, in_features), as in nn.Linear.", weight.name,
         to_string(shape));
  if (bias && shape_of(bias.sizes) != Dims{shape[0]})
    fail("{} is {}, but needs one value for each row of {}.", bias.name, to_string(shape_of(bias.sizes)), weight.name);
}

void check_features(const Argument& x, const Argument& weight) {
  const Dims shape = work::shape_of(x.operand());
  if (!shape.empty() && shape[-1] == weight.sizes[1].value) return;
  fail("{} is {}, but must end in the {} columns of {}.", x.name, to_string(shape), weight.sizes[1].value, weight.name);
}

void check_type(DType dtype, std::string_view x, const Argument& weight) {
  const DType own = weight.operand().values().dtype;
  if (own == dtype || size_of(own) == 1 || size_of(dtype) == 1) return;
  fail<InvalidType>("{} is {} and {} is {}, but they must have one type. Convert one, or use autocast.", x,
                    to_string(dtype), weight.name, to_string(own));
}

void check_layer(const Argument& x, DType dtype, std::string_view name, const Argument& weight, const Argument& bias) {
  check_weight(weight, bias);
  if (weight.operand().continuation() != nullptr)
    fail<InvalidType>("{} is a concat, but must be one matrix. Pass its parts apart.", weight.name);
  check_features(x, weight);
  check_type(dtype, name, weight);
}

void check_floats(const Argument& x) {
  if (const DType own = x.tensor().dtype; !is_plain_float(own))
    fail<InvalidType>("{} is {}, but must be float32, bfloat16 or float16. Convert it.", x.name, to_string(own));
}

TensorView stream_rows(Builder& builder, const Argument& x) {
  check_floats(x);
  const TensorView& tensor = x.tensor();
  if (tensor.shape.empty()) fail("{} has no axes, but must end in one of features.", x.name);
  return builder.reshape(tensor, as_rows(tensor.shape));
}

Kept Keeper::next(DType dtype, const Sizes& sizes) {
  if (call_.results.empty()) return {call_.for_backward(dtype, sizes)};
  const std::size_t index = next_++;
  return {call_.results[index], call_.cotangents[index]};
}

Hidden::Hidden(Fields& fields, std::string_view default_activation)
    : layout(gate_layout_in(fields)),
      rounds_z(flag_in(fields, "rounds_z")),
      activation(activation_in(fields).value_or(default_activation)) {
  activation.arguments_in(acc(), layout);
}

DType Hidden::saved_type(DType dtype) const {
  if (dtype != DType::bfloat16) return DType::float32;
  if (rounds_z) return dtype;
  const epilogue::Gradient found = epilogue::differentiate(
      layer_epilogue("'activation'", "", {.activation = activation}),
      {.n = 2, .wanted = {true}, .has_cotangent = {true}, .reusable = {false}, .gradient_type = dtype});
  return found.saved ? found.saved_type : dtype;
}

Value Pass::take(std::string_view name, const Input& given) {
  arguments.inputs.push_back(given);
  std::string own(name);
  while (!taken.insert(own).second) own += '_';
  return names.emplace_back(input(own));
}

void Pass::store(const Value& value, const TensorView& output) {
  values.push_back(value);
  arguments.outputs.push_back(output);
}

void Pass::run(Builder& builder, const Operand& dy, const Operand& weight, const std::optional<TensorView>& scale,
               const std::optional<TensorView>& offsets) {
  arguments.a = dy, arguments.b = weight, arguments.offsets = offsets;
  if (!values.empty()) gradient::multiply(builder, Epilogue(names, values, builder.name), arguments, scale);
}

void Pass::multiply(Builder& builder, const Operand& a, const Operand& b) {
  arguments.a = a, arguments.b = b;
  if (values.empty()) return;
  const Epilogue epilogue(names, values, builder.name);
  infer_outputs(epilogue, arguments);
  builder.product(epilogue, arguments);
}

void Pass::map(Builder& builder, const Dims& shape) {
  if (reused) store(reused->first, reused->second);
  if (!values.empty()) builder.map(Epilogue(names, values, builder.name), arguments.inputs, arguments.outputs, shape);
}

std::pair<Value, std::vector<Value>> Hidden::pull_back(const Activation& function, Backward& backward,
                                                       const TensorView& z, const Value& dh,
                                                       const std::optional<TensorView>& cotangent) const {
  const Vjp found = vjp([&](const std::vector<Value>& parts) { return std::vector{function.apply(parts)}; },
                        function.arguments_in(backward.take("z", z), layout));
  std::vector<Value> gradients = found.pullback({dh});
  if (cotangent) {
    const std::vector<Value> own = function.arguments_in(backward.take("dz", *cotangent), layout);
    for (std::size_t i = 0; i < own.size(); ++i) gradients[i] = gradients[i] + own[i];
  }
  return {found.outputs.front(), gradients};
}

Value Hidden::joined(const std::vector<Value>& parts) const {
  if (parts.size() == 1) return parts[0];
  return layout == GateLayout::pairs ? join_pairs(parts[0], parts[1]) : join_halves(parts[0], parts[1]);
}

TensorView Hidden::place_of_gradient(const Call& call, const TensorView& z, DType dtype) {
  const DType type = gradient_type(dtype);
  return call.consumes && z.dtype == type && is_contiguous(z) ? z : call.builder.empty(type, z.shape);
}

TensorView token_rows(const TensorView& out, const Argument& x, const Size& columns) {
  const Dims shape = shape_of(with_last(x.sizes, columns));
  if (out.shape != shape)
    fail("'out' is {}, but the result is {}. Pass a tensor of that shape.", to_string(out.shape), to_string(shape));
  if (const std::optional<TensorView> rows = reshaped(out, as_rows(shape))) return *rows;
  fail("'out' is {} with strides {}, but its leading axes must be viewable as one. Write to a dense tensor.",
       to_string(out.shape), to_string(out.strides));
}

TensorView cotangent_rows(const Call& call) {
  return call.builder.reshape(cotangent_of(call, 0), as_rows(call.results[0].shape));
}

TensorView cotangent_of(const Call& call, std::size_t index) {
  if (const std::optional<TensorView>& cotangent = call.cotangents[index]) return *cotangent;
  const TensorView zeros = call.builder.empty(call.results[index].dtype, call.results[index].shape);
  call.builder.fill_zeros(call.builder.reshape(zeros, as_rows(zeros.shape)));
  return zeros;
}

}  // namespace gemmsmith::recipes
