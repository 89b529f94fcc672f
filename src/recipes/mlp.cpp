// Two layers and their activation, with no pointwise pass in either direction.

#include "core/fail.hpp"
#include "gradient/multiply.hpp"
#include "recipes/layers.hpp"

namespace gemmsmith::recipes {
namespace {

struct MlpArguments {
  explicit MlpArguments(const Call& call)
      : x(call.arguments[0]),
        gate(call.arguments[1]),
        up(call.arguments[2]),
        down(call.arguments[3]),
        gate_bias(call.arguments[4]),
        up_bias(call.arguments[5]),
        down_bias(call.arguments[6]) {}

  /// Gate and up as the B of the first product.
  Operand first() const {
    return work::transposed(gate ? work::joined({gate.operand(), up.operand()}, -2) : up.operand());
  }

  void check() const {
    const DType dtype = x.tensor().dtype;
    for (const auto& [weight, bias] :
         {std::pair(&gate, &gate_bias), std::pair(&up, &up_bias), std::pair(&down, &down_bias)}) {
      if (weight == &gate && !gate && !gate_bias) continue;
      check_weight(*weight, *bias);
      if (weight->operand().continuation() != nullptr)
        fail<InvalidType>("{} is a concat, but must be one matrix. Pass gate and up apart.", weight->name);
      const DType own = weight->operand().values().dtype;
      if (own == dtype || size_of(own) == 1 || size_of(dtype) == 1) continue;
      fail<InvalidType>("'x' is {} and {} is {}, but they must have one type. Convert one, or use autocast.",
                        to_string(dtype), weight->name, to_string(own));
    }
    if (gate && shape_of(gate.sizes) != shape_of(up.sizes)) {
      fail("'gate_weight' is {}, but must match 'up_weight', {}.", to_string(shape_of(gate.sizes)),
           to_string(shape_of(up.sizes)));
    }
    if (gate && !gate.operand().quantized() != !up.operand().quantized())
      fail<InvalidType>("only one of 'gate_weight' and 'up_weight' is a Quantized. Pass both as one, or neither.");
    check_features(x, up);
  }

  const Argument &x, &gate, &up, &down, &gate_bias, &up_bias, &down_bias;
};

class Mlp final : public Rule {
 public:
  explicit Mlp(Fields& fields) : hidden_(fields, "silu") {
    parameters = {{"x", true},   {"gate_weight", true}, {"up_weight", true}, {"down_weight", true},
                  {"gate_bias"}, {"up_bias"},           {"down_bias"}};
    if (hidden_.layout == GateLayout::pairs) fail("'gate_layout' is pairs, but an MLP's gate and up are halves.");
  }

  void forward(Call& call) const override {
    const MlpArguments layer(call);
    layer.check();
    Builder& builder = call.builder;
    Arguments first{builder.reshape(layer.x.tensor(), as_rows(layer.x.tensor().shape)), layer.first()};
    std::vector<Value> names;
    const auto biased = [&](const Value& value, const Argument& bias, std::string_view name) {
      if (bias) first.inputs.push_back(bias.input());
      return bias ? value + names.emplace_back(input(name)) : value;
    };
    const Activation function = function_of(layer);
    std::vector<Value> parts = function.arguments_in(acc(), GateLayout::halves);
    Value z = layer.gate ? acc() : biased(acc(), layer.up_bias, "bias");
    parts = layer.gate ? std::vector{biased(parts[0], layer.gate_bias, "gate_bias"),
                                     biased(parts[1], layer.up_bias, "up_bias")}
                       : function.arguments_in(z, GateLayout::halves);
    if (layer.gate && !names.empty()) z = hidden_.joined(parts);
    std::vector outputs = {function.apply(parts)};

    const OutputSpec spec = infer_outputs(Epilogue(names, outputs, builder.name), first).front();
    if (spec.shape[1] != layer.down.sizes[1].value) {
      fail(
          "'down_weight' is {}, but needs a column for each of the activation's {}. Weights are (out_features, "
          "in_features).",
          to_string(shape_of(layer.down.sizes)), spec.shape[1]);
    }
    const TensorView h = builder.empty(spec.dtype, spec.shape);
    const TensorView y = call.layer_result(spec.dtype, with_last(layer.x.sizes, layer.down.sizes[0]));
    first.outputs = {h};
    if (call.is_training()) {
      outputs.push_back(z);
      first.outputs.push_back(call.kept(hidden_.saved_type(spec.dtype),
                                        {count_of(layer.x.sizes, 1), layer.up.sizes[0] * (layer.gate ? 2 : 1)}));
    }
    builder.product(Epilogue(names, outputs, builder.name), first);
    Arguments second{h, work::transposed(layer.down.operand()), {}, {token_rows(y, layer.x, layer.down.sizes[0])}};
    if (layer.down_bias) second.inputs = {layer.down_bias.input()};
    const Epilogue last = layer_epilogue(builder.name, layer.down_bias ? "bias" : "", {});
    infer_outputs(last, second);
    builder.product(last, second);
  }

  void backward(Call& call) const override {
    const MlpArguments layer(call);
    Builder& builder = call.builder;
    const TensorView &z = call.results[1], given = cotangent_rows(call);
    const DType dtype = size_of(layer.x.tensor().dtype) > 1 ? layer.x.tensor().dtype : DType::bfloat16;
    const gradient::Narrowed dy = gradient::narrowed(builder, given, dtype);

    Hidden::Backward first;
    const auto [activated, parts] = hidden_.pull_back(function_of(layer), first, z, acc(), call.cotangents[1]);
    const Value whole = hidden_.joined(parts);
    const TensorView wide = Hidden::place_of_gradient(call, z, dtype);
    const TensorView h = builder.empty(dtype, {z.shape[0], layer.down.sizes[1].value});
    const bool wants_dz = layer.x.is_wanted() || layer.gate.is_wanted() || layer.up.is_wanted();
    if (wants_dz) first.store(whole, wide);
    if (layer.down.is_wanted()) first.store(activated, h);
    for (const auto& [bias, value] :
         {std::pair(&layer.gate_bias, parts[0]), std::pair(&layer.up_bias, layer.gate ? parts[1] : whole)}) {
      if (const std::optional<TensorView>& target = bias->gradient())
        first.store(sum(value, {{-2}}), builder.place_for(*target, target->shape));
    }
    std::optional<TensorView> largest;
    if (wants_dz && dtype == DType::float16)
      first.store(gradient::largest_of(whole), largest.emplace(builder.empty(DType::float32, {})));
    first.run(builder, dy.values, layer.down.operand(), dy.scale);

    // This comes first, which frees the activation before any other gradient is allocated.
    if (const auto& target = layer.down.gradient())
      gradient::multiply(builder, dy.values.transposed(), h, dy.scale, *target);
    if (const auto& target = layer.down_bias.gradient()) builder.contribute(*target, given);
    const auto [dz, scale] = gradient::narrowed(builder, wide, dtype, {}, largest);
    if (const auto& target = layer.x.gradient())
      gradient::multiply(builder, dz, work::transposed(layer.first()), scale, *target);
    const Operand x =
        gradient::widened(builder, builder.reshape(layer.x.tensor(), as_rows(layer.x.tensor().shape)), dtype);
    const std::int64_t inner = layer.up.sizes[0].value;
    for (const auto& [weight, start] :
         {std::pair(&layer.gate, std::int64_t{0}), std::pair(&layer.up, dz.shape[1] - inner)}) {
      if (const auto& target = weight->gradient())
        gradient::multiply(builder, sliced(dz, 1, start, inner).transposed(), x, scale, *target);
    }
  }

 private:
  Activation function_of(const MlpArguments& layer) const {
    return layer.gate ? with_gate(hidden_.activation) : hidden_.activation;
  }

  Hidden hidden_;
};

}  // namespace

RulePointer mlp_rule(Fields& fields) { return std::make_unique<Mlp>(fields); }

}  // namespace gemmsmith::recipes
