// Two layers and their activation, with no pointwise pass in either direction: alone, or after a norm and around a
// residual.

#include "core/fail.hpp"
#include "gradient/multiply.hpp"
#include "recipes/residual.hpp"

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
  /// `own` are its parameters but for the extras, and `layers` are named for those.
  MlpRule(Fields& fields, std::vector<Recipe::Parameter> own, std::initializer_list<std::string_view> layers)
      : hidden_(fields, "silu"), extras_(fields, parameters = std::move(own), layers) {
    if (hidden_.layout == GateLayout::pairs) fail("'gate_layout' is pairs, but an MLP's gate and up are halves.");
  }

  static std::vector<Recipe::Parameter> with_weights(const Recipe::Parameter& x,
                                                     const std::vector<Recipe::Parameter>& others) {
    std::vector<Recipe::Parameter> all = {
        x,           {"gate_weight", true}, {"up_weight", true}, {"down_weight", true}, {"gate_bias"},
        {"up_bias"}, {"down_bias"}};
    all.insert(all.end(), others.begin(), others.end());
    return all;
  }

  const Extras& extras() const { return extras_; }

  void adopt_weights(Call& call, DType dtype) const {
    for (const std::size_t weight : {1, 2, 3}) extras_.fp8().adopt(call, weight, dtype);
  }

  /// The type of the activation, where the first product's A has `dtype`. It checks the activation's width.
  DType activation_type(const Builder& builder, const MlpArguments& layer, DType dtype) const {
    Pass pass;
    const Value activated = function_of(layer).apply(biased(layer, pass, acc(), 1).first);
    pass.arguments.a = TensorView(nullptr, dtype, as_rows(layer.x.tensor().shape), builder.device);
    pass.arguments.b = layer.first();
    const OutputSpec spec = infer_outputs(Epilogue(pass.names, {activated}, builder.name), pass.arguments).front();
    if (spec.shape[1] != layer.down.sizes[1].value) {
      fail(
          "'down_weight' is {}, but needs a column for each of the activation's {}. Weights are (out_features, "
          "in_features).",
          to_string(shape_of(layer.down.sizes)), spec.shape[1]);
    }
    return spec.dtype;
  }

  /// It keeps z, and then what the adapters do.
  struct Products {
    Kept z;
    SharedInput first, second;
  };

  Products products_of(Call& call, const MlpArguments& layer, DType dtype, DType activated, Keeper& keeper,
                       SharedInput::Keeps keeps) const {
    const LinearLayer gate = extras_.layer(call, 0, layer.gate, layer.gate_bias);
    const LinearLayer up = extras_.layer(call, 1, layer.up, layer.up_bias);
    const Sizes &x = layer.x.sizes, z = {count_of(x, 1), layer.up.sizes[0] * (layer.gate ? 2 : 1)};
    return {keeper.next(hidden_.saved_type(activated), z),
            {call.builder, layer.gate ? std::vector{gate, up} : std::vector{up}, x, dtype, keeper, keeps},
            {call.builder,
             {extras_.layer(call, 2, layer.down, layer.down_bias)},
             with_last(x, layer.down.sizes[1]),
             activated,
             keeper}};
  }

  /// Runs the first product, once that has its input, and returns the second.
  Sum multiply(Call& call, const MlpArguments& layer, Products& both) const {
    Builder& builder = call.builder;
    const bool is_one = !layer.gate || both.first.is_one_product();
    First first = is_one ? activate(layer, both) : activate_apart(call, layer, both);
    both.second.feed(first.sum.pass, first.activated, [&] {
      if (call.is_training()) first.sum.pass.store(first.sum.value, first.place);
      first.sum.run(builder);
    });
    Sum second = both.second.products().front();
    second.add_bias(layer.down_bias);
    return second;
  }

  struct Pulled {
    /// Of the gate and the up, or of the up alone.
    std::vector<gradient::Narrowed> dz;
    /// See `Norm::store_overlap`.
    std::vector<TensorView> overlaps;
  };

  /// From `given` as far as z's gradient, with those of the biases and of the down layer.
  Pulled pull_to_z(Call& call, const MlpArguments& layer, Products& both, const TensorView& given, bool wants_d,
                   const Norm* norm = nullptr) const {
    Builder& builder = call.builder;
    const TensorView& z = both.z.tensor;
    const DType dtype = both.first.dtype();
    const bool wants_dz =
        wants_d || both.first.needs_input() ||
        std::ranges::any_of(both.first.layers(), [](const LinearLayer& own) { return own.adapter.b.is_wanted(); });
    const gradient::Narrowed dy = gradient::narrowed(builder, given, dtype);

    Sum dh = both.second.pull_to_input({dy});
    Pass& first = dh.pass;
    const std::size_t place_of_z = first.names.size();
    const auto [activated, parts] = hidden_.pull_back(function_of(layer), first, z, dh.value, both.z.cotangent);
    const Value whole = hidden_.joined(parts);
    const TensorView wide = Hidden::place_of_gradient(call, z, dtype);
    const TensorView h = builder.empty(dtype, {z.shape[0], layer.down.sizes[1].value});
    if (wants_dz) first.store(whole, wide);
    if (both.second.needs_input()) first.store(activated, h);
    for (const auto& [bias, value] :
         {std::pair(&layer.gate_bias, parts[0]), std::pair(&layer.up_bias, layer.gate ? parts[1] : whole)}) {
      if (const std::optional<TensorView>& target = bias->gradient())
        first.store(sum(value, {{-2}}), builder.place_for(*target, target->shape));
    }
    Pulled pulled;
    std::optional<TensorView> largest;
    if (wants_dz && dtype == DType::float16)
      first.store(gradient::largest_of(whole), largest.emplace(builder.empty(DType::float32, {})));
    if (norm != nullptr) {
      const std::vector<Value> products = biased(layer, first, Value(first.names[place_of_z]), -1).first;
      const Value left = products[0] * parts[0];
      pulled.overlaps = {norm->store_overlap(builder, first, parts.size() == 1 ? left : left + products[1] * parts[1])};
    }
    dh.run(builder);

    // This comes first, which frees the activation before any other gradient is allocated.
    both.second.pull_to_weights({dy}, h);
    if (const auto& target = layer.down_bias.gradient()) builder.contribute(*target, given);
    const auto [values, scale] = gradient::narrowed(builder, wide, dtype, {}, largest);
    const std::int64_t inner = layer.up.sizes[0].value;
    if (layer.gate) pulled.dz.push_back({sliced(values, 1, 0, inner), scale});
    pulled.dz.push_back({sliced(values, 1, values.shape[1] - inner, inner), scale});
    return pulled;
  }

 private:
  /// The product that gives the activation. Its value is z, or the up's half of that, which is kept in `place`.
  struct First {
    Sum sum;
    Value activated;
    TensorView place;
  };

  First activate(const MlpArguments& layer, Products& both) const {
    Sum sum = layer.gate ? Sum{{.arguments = {both.first.operand(0), work::joined(both.first.weights(), -1)}}, acc()}
                         : both.first.products().front();
    const auto [parts, z] = biased(layer, sum.pass, layer.gate ? both.first.scaled(sum.pass, acc()) : sum.value, 1);
    sum.value = z;
    return {sum, function_of(layer).apply(parts), both.z.tensor};
  }

  /// The same where the gate and the up have operands of their own. The gate's product runs first.
  First activate_apart(Call& call, const MlpArguments& layer, Products& both) const {
    std::vector<Sum> sums = both.first.products();
    Sum &gate = sums[0], &up = sums[1];
    const TensorView& z = both.z.tensor;
    const std::int64_t inner = z.shape[1] / 2;
    const TensorView stored =
        call.is_training() ? sliced(z, 1, 0, inner) : call.builder.empty(z.dtype, {z.shape[0], inner});
    gate.add_bias(layer.gate_bias), up.add_bias(layer.up_bias);
    gate.pass.store(gate.value, stored);
    gate.run(call.builder);
    const Value activated = function_of(layer).apply({up.pass.take("gate", stored), up.value});
    return {up, activated, sliced(z, 1, inner, inner)};
  }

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
  Extras extras_;
};

class Mlp final : public MlpRule {
 public:
  explicit Mlp(Fields& fields) : MlpRule(fields, with_weights({"x", true}, {}), {"gate", "up", "down"}) {}

  void forward(Call& call) const override {
    const MlpArguments layer(call);
    const TensorView& x = layer.x.tensor();
    adopt_weights(call, x.dtype);
    layer.check(x.dtype);
    const DType activated = activation_type(call.builder, layer, x.dtype);
    const TensorView y = call.layer_result(activated, with_last(layer.x.sizes, layer.down.sizes[0]));
    Keeper keeper(call, 1);
    Products both = products_of(call, layer, x.dtype, activated, keeper, SharedInput::Keeps::fp8_input);
    both.first.feed(call.builder.reshape(x, as_rows(x.shape)));
    Sum sum = multiply(call, layer, both);
    sum.pass.store(sum.value, token_rows(y, layer.x, layer.down.sizes[0]));
    sum.run(call.builder);
  }

  void backward(Call& call) const override {
    const MlpArguments layer(call);
    Builder& builder = call.builder;
    const TensorView& x = layer.x.tensor();
    const DType dtype = size_of(x.dtype) > 1 ? x.dtype : DType::bfloat16;
    adopt_weights(call, x.dtype);
    Keeper keeper(call, 1);
    Products both = products_of(call, layer, dtype, dtype, keeper, SharedInput::Keeps::fp8_input);
    const std::vector<gradient::Narrowed> dz =
        pull_to_z(call, layer, both, cotangent_rows(call), layer.x.is_wanted()).dz;
    Sum dx = both.first.pull_to_input(dz);
    if (const auto& target = layer.x.gradient()) dx.pass.store(dx.value, builder.place_for(*target, as_rows(x.shape)));
    dx.run(builder);
    both.first.pull_to_weights(dz, gradient::widened(builder, builder.reshape(x, as_rows(x.shape)), dtype).values());
  }
};

/// h + mlp(norm(h)), where h is x plus a linear layer of `branch`, if there is one. A norm may also follow that layer
/// and the MLP, and each norm may be absent.
class NormMlp final : public MlpRule {
 public:
  explicit NormMlp(Fields& fields)
      : MlpRule(fields,
                with_weights({"x"}, {{"norm_weight"},
                                     {"epsilon"},
                                     {"branch", true},
                                     {"branch_weight", true},
                                     {"branch_bias"},
                                     {"branch_norm_weight"},
                                     {"result_norm_weight"}}),
                {"gate", "up", "down", "branch"}),
        fields_(fields) {}

  void forward(Call& call) const override {
    const MlpArguments layer(call);
    Builder& builder = call.builder;
    const TensorView x = stream_rows(builder, layer.x);
    const DType dtype = fields_.product_type(layer.x, layer.up);
    adopt_all(call, dtype);
    layer.check(dtype);
    if (layer.down.sizes[0].value != x.shape[1])
      fail("'down_weight' has {} rows, but its result is added to 'x', of {} features.", layer.down.sizes[0].value,
           x.shape[1]);
    if (const LinearLayer own = branch_layer(call); call.arguments[9] || own.weight || own.bias || call.arguments[12])
      Branch::check(layer.x, call.arguments[9], own);

    const TensorView y = call.layer_result(x.dtype, layer.x.sizes);
    Parts parts = parts_of(call, layer, x, activation_type(builder, layer, dtype));
    SharedInput& input = parts.both.first;
    Sum h = parts.branch ? parts.after_branch.forward(parts.branch->forward(), x) : no_product(builder, x.shape);
    h.value = parts.branch ? cast(h.value, x.dtype) : h.pass.take("x", x);
    if (parts.branch) h.pass.store(h.value, parts.h.tensor);
    if (parts.norm) {
      parts.norm->fold(builder, input, h.pass, h.value, [&] { h.run(builder); });
    } else if (x.dtype != dtype || input.quantizes()) {
      input.feed(h.pass, h.value, [&] { h.run(builder); });
    } else {
      h.run(builder);
      input.feed(parts.h.tensor);
    }
    Sum sum = parts.after_mlp.forward(multiply(call, layer, parts.both), parts.h.tensor);
    sum.pass.store(sum.value, token_rows(y, layer.x, layer.x.sizes.back()));
    sum.run(builder);
  }

  void backward(Call& call) const override {
    const MlpArguments layer(call);
    Builder& builder = call.builder;
    const DType dtype = fields_.product_type(layer.x, layer.up);
    adopt_all(call, dtype);
    Parts parts = parts_of(call, layer, stream_rows(builder, layer.x), dtype);
    const TensorView &h = parts.h.tensor, dy = cotangent_rows(call);
    SharedInput& input = parts.both.first;
    const bool wants_dh =
        layer.x.is_wanted() || call.arguments[12].is_wanted() || (parts.branch && parts.branch->is_wanted());
    // z is the product of a rounded input where that is quantized, so its overlap would not be the norm's.
    const bool finds_overlap = wants_dh && !input.quantizes() && !call.is_differentiated;
    const auto [dz, overlaps] =
        pull_to_z(call, layer, parts.both, parts.after_mlp.backward(dy), wants_dh || call.arguments[7].is_wanted(),
                  finds_overlap && parts.norm ? &*parts.norm : nullptr);
    std::optional<TensorView> dh;
    if (const auto& target = layer.x.gradient(); wants_dh)
      dh = target ? builder.place_for(*target, h.shape) : builder.empty(h.dtype, h.shape);
    Sum d = input.pull_to_input(dz);
    if (parts.norm) {
      const Norm::Pull pull{overlaps, parts.squares.cotangent, {dy, parts.h.cotangent}, dh};
      input.pull_to_weights(dz, parts.norm->pull_through(builder, input, d, pull));
    } else {
      if (parts.h.cotangent) d.value = d.value + d.pass.take("dh", *parts.h.cotangent);
      if (dh) d.pass.store(d.value + d.pass.take("dy", dy), *dh);
      d.run(builder);
      input.pull_to_weights(dz, gradient::widened(builder, h, input.dtype()).values());
    }
    if (parts.branch && dh) parts.branch->backward(parts.after_branch.backward(*dh));
  }

 private:
  /// In the order of their kept results. h is none if it is x.
  struct Parts {
    Kept squares, h;
    Products both;
    Residual after_branch, after_mlp;
    std::optional<Branch> branch = {};
    std::optional<Norm> norm = {};
  };

  void adopt_all(Call& call, DType dtype) const {
    adopt_weights(call, dtype);
    if (const Argument& branch = call.arguments[9]) extras().fp8().adopt(call, 10, branch.tensor().dtype);
  }

  LinearLayer branch_layer(Call& call) const { return extras().layer(call, 3, call.arguments[10], call.arguments[11]); }

  Parts parts_of(Call& call, const MlpArguments& layer, const TensorView& x, DType activated) const {
    const Argument &weight = call.arguments[7], &epsilon = call.arguments[8], &branch = call.arguments[9];
    const Sizes rows = {count_of(layer.x.sizes, 1), layer.x.sizes.back()};
    const DType dtype = fields_.product_type(layer.x, layer.up);
    Keeper keeper(call, 1);
    Parts parts{weight ? keeper.next(DType::float32, with_last(rows, 1)) : Kept(),
                branch ? keeper.next(x.dtype, rows) : Kept{x},
                products_of(call, layer, dtype, activated, keeper, SharedInput::Keeps::adapters),
                {call.builder, fields_, call.arguments[12], epsilon, dtype, rows, keeper},
                {call.builder, fields_, call.arguments[13], epsilon, dtype, rows, keeper}};
    if (branch) parts.branch.emplace(call.builder, branch, branch_layer(call), keeper);
    if (weight) parts.norm.emplace(fields_, weight, epsilon, parts.h.tensor, parts.squares.tensor);
    return parts;
  }

  NormFields fields_;
};

}  // namespace

RulePointer mlp_rule(Fields& fields) { return std::make_unique<Mlp>(fields); }
RulePointer norm_mlp_rule(Fields& fields) { return std::make_unique<NormMlp>(fields); }

}  // namespace gemmsmith::recipes
