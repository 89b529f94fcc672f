// Two layers and their activation, with no pointwise pass in either direction: alone, or after a norm and around a
// residual.

#include "core/fail.hpp"
#include "gradient/multiply.hpp"
#include "recipes/norm.hpp"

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

  /// `dtype` is that of the first product's A.
  void check(DType dtype) const {
    for (const auto& [weight, bias] :
         {std::pair(&gate, &gate_bias), std::pair(&up, &up_bias), std::pair(&down, &down_bias)}) {
      if (weight == &gate && !gate && !gate_bias) continue;
      check_weight(*weight, *bias);
      if (weight->operand().continuation() != nullptr)
        fail<InvalidType>("{} is a concat, but must be one matrix. Pass gate and up apart.", weight->name);
      check_type(dtype, "'x'", *weight);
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

/// The products that an MLP has with or without a norm.
class MlpRule : public Rule {
 protected:
  explicit MlpRule(Fields& fields) : hidden_(fields, "silu") {
    parameters = {{"x", true},   {"gate_weight", true}, {"up_weight", true}, {"down_weight", true},
                  {"gate_bias"}, {"up_bias"},           {"down_bias"}};
    if (hidden_.layout == GateLayout::pairs) fail("'gate_layout' is pairs, but an MLP's gate and up are halves.");
  }

  /// The first product's epilogue, before it has memory.
  struct First {
    Pass pass;
    Value activated, z;
    OutputSpec spec;
  };

  First first_of(Builder& builder, const MlpArguments& layer, const Norm::Folded& x) const {
    Pass pass;
    const auto [parts, z] = biased(layer, pass, x.product(pass), 1);
    const Value activated = function_of(layer).apply(parts);
    pass.arguments.a = x.operand, pass.arguments.b = layer.first();
    const OutputSpec spec = infer_outputs(Epilogue(pass.names, {activated}, builder.name), pass.arguments).front();
    if (spec.shape[1] != layer.down.sizes[1].value) {
      fail(
          "'down_weight' is {}, but needs a column for each of the activation's {}. Weights are (out_features, "
          "in_features).",
          to_string(shape_of(layer.down.sizes)), spec.shape[1]);
    }
    return {pass, activated, z, spec};
  }

  /// Both products. It adds z to the kept results.
  void multiply(Call& call, const MlpArguments& layer, First first, const TensorView& y,
                const std::optional<TensorView>& residual = {}) const {
    Builder& builder = call.builder;
    const TensorView h = builder.empty(first.spec.dtype, first.spec.shape);
    first.pass.store(first.activated, h);
    if (call.is_training()) {
      first.pass.store(first.z, call.kept(hidden_.saved_type(h.dtype),
                                          {count_of(layer.x.sizes, 1), layer.up.sizes[0] * (layer.gate ? 2 : 1)}));
    }
    first.pass.multiply(builder, first.pass.arguments.a, layer.first());
    Pass second;
    const Value value = layer.down_bias ? acc() + second.take("bias", layer.down_bias.input()) : acc();
    second.store(residual ? value + second.take("residual", *residual) : value,
                 token_rows(y, layer.x, layer.down.sizes[0]));
    second.multiply(builder, h, work::transposed(layer.down.operand()));
  }

  struct Pulled {
    gradient::Narrowed dz;
    /// See `Norm::store_overlap`.
    std::optional<TensorView> overlap;
  };

  /// From `given` as far as z's gradient, with those of the biases and of the down weight. z is the last result.
  Pulled pull_to_z(Call& call, const MlpArguments& layer, const TensorView& given, DType dtype, bool wants_dz,
                   const Norm* norm = nullptr) const {
    Builder& builder = call.builder;
    const TensorView& z = call.results.back();
    const gradient::Narrowed dy = gradient::narrowed(builder, given, dtype);

    Pass first;
    const auto [activated, parts] = hidden_.pull_back(function_of(layer), first, z, acc(), call.cotangents.back());
    const Value whole = hidden_.joined(parts);
    const TensorView wide = Hidden::place_of_gradient(call, z, dtype);
    const TensorView h = builder.empty(dtype, {z.shape[0], layer.down.sizes[1].value});
    if (wants_dz) first.store(whole, wide);
    if (layer.down.is_wanted()) first.store(activated, h);
    for (const auto& [bias, value] :
         {std::pair(&layer.gate_bias, parts[0]), std::pair(&layer.up_bias, layer.gate ? parts[1] : whole)}) {
      if (const std::optional<TensorView>& target = bias->gradient())
        first.store(sum(value, {{-2}}), builder.place_for(*target, target->shape));
    }
    std::optional<TensorView> largest, overlap;
    if (wants_dz && dtype == DType::float16)
      first.store(gradient::largest_of(whole), largest.emplace(builder.empty(DType::float32, {})));
    if (norm != nullptr) {
      const std::vector<Value> products = biased(layer, first, Value(first.names.front()), -1).first;
      const Value left = products[0] * parts[0];
      overlap = norm->store_overlap(builder, first, parts.size() == 1 ? left : left + products[1] * parts[1]);
    }
    first.run(builder, dy.values, layer.down.operand(), dy.scale);

    // This comes first, which frees the activation before any other gradient is allocated.
    if (const auto& target = layer.down.gradient())
      gradient::multiply(builder, dy.values.transposed(), h, dy.scale, *target);
    if (const auto& target = layer.down_bias.gradient()) builder.contribute(*target, given);
    return {gradient::narrowed(builder, wide, dtype, {}, largest), overlap};
  }

  /// The gradients of the gate and up weights, whose input was `x`.
  static void pull_to_weights(Builder& builder, const MlpArguments& layer, const gradient::Narrowed& dz,
                              const Operand& x) {
    const std::int64_t inner = layer.up.sizes[0].value;
    for (const auto& [weight, start] :
         {std::pair(&layer.gate, std::int64_t{0}), std::pair(&layer.up, dz.values.shape[1] - inner)}) {
      if (const auto& target = weight->gradient())
        gradient::multiply(builder, sliced(dz.values, 1, start, inner).transposed(), x, dz.scale, *target);
    }
  }

 private:
  Activation function_of(const MlpArguments& layer) const {
    return layer.gate ? with_gate(hidden_.activation) : hidden_.activation;
  }

  /// `value` with the biases added, or subtracted if `sign` is negative: as the activation's arguments, and whole.
  std::pair<std::vector<Value>, Value> biased(const MlpArguments& layer, Pass& pass, const Value& value,
                                              int sign) const {
    const auto with = [&](const Value& part, const Argument& bias, std::string_view name) {
      if (!bias) return part;
      const Value term = pass.take(name, bias.input());
      return sign > 0 ? part + term : part - term;
    };
    const Value whole = layer.gate ? value : with(value, layer.up_bias, "bias");
    std::vector<Value> parts = function_of(layer).arguments_in(whole, GateLayout::halves);
    if (!layer.gate || (!layer.gate_bias && !layer.up_bias)) return {parts, whole};
    parts = {with(parts[0], layer.gate_bias, "gate_bias"), with(parts[1], layer.up_bias, "up_bias")};
    return {parts, hidden_.joined(parts)};
  }

  Hidden hidden_;
};

class Mlp final : public MlpRule {
 public:
  explicit Mlp(Fields& fields) : MlpRule(fields) {}

  void forward(Call& call) const override {
    const MlpArguments layer(call);
    const TensorView& x = layer.x.tensor();
    layer.check(x.dtype);
    const First first = first_of(call.builder, layer, {call.builder.reshape(x, as_rows(x.shape))});
    multiply(call, layer, first, call.layer_result(first.spec.dtype, with_last(layer.x.sizes, layer.down.sizes[0])));
  }

  void backward(Call& call) const override {
    const MlpArguments layer(call);
    Builder& builder = call.builder;
    const TensorView& x = layer.x.tensor();
    const DType dtype = size_of(x.dtype) > 1 ? x.dtype : DType::bfloat16;
    const bool wants_dz = layer.x.is_wanted() || layer.gate.is_wanted() || layer.up.is_wanted();
    const gradient::Narrowed dz = pull_to_z(call, layer, cotangent_rows(call), dtype, wants_dz).dz;
    if (const auto& target = layer.x.gradient())
      gradient::multiply(builder, dz.values, work::transposed(layer.first()), dz.scale, *target);
    pull_to_weights(builder, layer, dz, gradient::widened(builder, builder.reshape(x, as_rows(x.shape)), dtype));
  }
};

/// h + mlp(norm(h)), where h is x plus a linear layer of `branch`, if there is one. Its kept results are h's squares,
/// h unless that is x, and z.
class NormMlp final : public MlpRule {
 public:
  explicit NormMlp(Fields& fields) : MlpRule(fields), fields_(fields) {
    parameters.front() = {"x"};
    parameters.insert(parameters.end(),
                      {{"norm_weight"}, {"epsilon"}, {"branch", true}, {"branch_weight", true}, {"branch_bias"}});
  }

  void forward(Call& call) const override {
    const MlpArguments layer(call);
    const Argument &branch = call.arguments[9], &weight = call.arguments[10], &bias = call.arguments[11];
    Builder& builder = call.builder;
    const TensorView x = stream_rows(builder, layer.x);
    const DType dtype = fields_.product_type(layer.x, layer.up);
    layer.check(dtype);
    if (layer.down.sizes[0].value != x.shape[1])
      fail("'down_weight' has {} rows, but its result is added to 'x', of {} features.", layer.down.sizes[0].value,
           x.shape[1]);
    const bool has_branch = branch || weight || bias;
    if (has_branch) check_branch(layer.x, branch, weight, bias);

    const TensorView y = call.layer_result(x.dtype, layer.x.sizes);
    const Size tokens = count_of(layer.x.sizes, 1);
    const TensorView squares = call.for_backward(DType::float32, {tokens, 1});
    const TensorView h = has_branch ? call.for_backward(x.dtype, {tokens, layer.x.sizes.back()}) : x;
    const Norm norm(fields_, call.arguments[7], call.arguments[8], h, squares);
    const auto after_branch = [&] {
      Pass pass;
      const Value product = bias ? acc() + pass.take("bias", bias.input()) : acc();
      const Value value = cast(product + pass.take("residual", x), x.dtype);
      pass.store(value, h);
      return norm.fold(builder, dtype, pass, value, [&] {
        pass.multiply(builder, stream_rows(builder, branch), work::transposed(weight.operand()));
      });
    };
    multiply(call, layer, first_of(builder, layer, has_branch ? after_branch() : norm.fold(builder, dtype)), y, h);
  }

  void backward(Call& call) const override {
    const MlpArguments layer(call);
    const Argument &branch = call.arguments[9], &weight = call.arguments[10], &bias = call.arguments[11];
    Builder& builder = call.builder;
    const DType dtype = fields_.product_type(layer.x, layer.up);
    const TensorView h = branch ? call.results[2] : stream_rows(builder, layer.x), dy = cotangent_rows(call);
    const Norm norm(fields_, call.arguments[7], call.arguments[8], h, call.results[1]);
    const bool wants_dh = layer.x.is_wanted() || branch.is_wanted() || weight.is_wanted() || bias.is_wanted();
    const bool wants_weights = layer.gate.is_wanted() || layer.up.is_wanted();
    const bool wants_d = wants_dh || call.arguments[7].is_wanted();
    const auto [dz, overlap] = pull_to_z(call, layer, dy, dtype, wants_d || wants_weights, wants_dh ? &norm : nullptr);

    Pass pass;
    const Norm::Terms terms = norm.terms(pass);
    const std::optional<TensorView>& dx = layer.x.gradient();
    const TensorView dh = dx ? builder.place_for(*dx, h.shape) : builder.empty(h.dtype, h.shape);
    if (overlap) {
      const Value value = norm.pull_back(pass, terms, acc(), *overlap, call.cotangents[1]) + pass.take("dy", dy);
      const std::optional<TensorView> own = branch ? call.cotangents[2] : std::nullopt;
      pass.store(own ? value + pass.take("dh", *own) : value, dh);
    }
    norm.store_weight_gradient(builder, pass, terms, acc());
    const TensorView normalized = wants_d ? builder.empty(dtype, h.shape) : norm.result(builder, dtype);
    if (wants_d && wants_weights) pass.store(terms.result(), normalized);
    pass.run(builder, dz.values, work::transposed(layer.first()), dz.scale);
    pull_to_weights(builder, layer, dz, normalized);
    if (!branch) return;

    if (const auto& target = bias.gradient()) builder.contribute(*target, dh);
    const auto [values, scale] = gradient::narrowed(builder, dh, branch.tensor().dtype);
    if (const auto& target = branch.gradient()) gradient::multiply(builder, values, weight.operand(), scale, *target);
    if (const auto& target = weight.gradient())
      gradient::multiply(builder, values.transposed(), stream_rows(builder, branch), scale, *target);
  }

 private:
  static void check_branch(const Argument& x, const Argument& branch, const Argument& weight, const Argument& bias) {
    check_weight(weight, bias);
    if (weight.operand().continuation() != nullptr)
      fail<InvalidType>("{} is a concat, but must be one matrix.", weight.name);
    check_features(branch, weight);
    check_type(branch.tensor().dtype, branch.name, weight);
    const Dims shape = shape_of(with_last(branch.sizes, weight.sizes[0]));
    if (shape != shape_of(x.sizes))
      fail("the product of 'branch' is {}, but is added to 'x', {}.", to_string(shape), to_string(shape_of(x.sizes)));
  }

  NormFields fields_;
};

}  // namespace

RulePointer mlp_rule(Fields& fields) { return std::make_unique<Mlp>(fields); }
RulePointer norm_mlp_rule(Fields& fields) { return std::make_unique<NormMlp>(fields); }

}  // namespace gemmsmith::recipes
