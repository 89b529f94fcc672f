// A linear layer with a low-rank term: y = x·Wᵀ + bias + scale·(x⊙keep)·Aᵀ·Bᵀ. Both passes have that form, since
// dx = dy·W + scale·(dy·B·A)⊙keep. Without W, the bias is the result of a layer that has run by itself.

#include "core/fail.hpp"
#include "gradient/multiply.hpp"
#include "recipes/layers.hpp"

namespace gemmsmith::recipes {
namespace {

struct LoraArguments {
  explicit LoraArguments(const Call& call)
      : x(call.arguments[0]),
        weight(call.arguments[1]),
        a(call.arguments[2]),
        b(call.arguments[3]),
        bias(call.arguments[4]),
        scale(call.arguments[5]),
        keep(call.arguments[6]) {}

  void check() const {
    for (const Argument* each : {&x, &a, &b}) {
      const DType own = each->tensor().dtype;
      if (own == DType::float32 || own == DType::bfloat16 || own == DType::float16) continue;
      fail<InvalidType>("{} is {}, but must be float32, bfloat16 or float16. Convert it.", each->name, to_string(own));
    }
    weight ? check_beside_weight() : check_beside_result();
    if (scale.value && (!scale.tensor().shape.empty() || scale.is_wanted()))
      fail(
          "'scale' must be a number, or a tensor with no axes that needs no gradient. Multiply 'lora_b' by any other.");
    if (keep && (keep.tensor().dtype != DType::boolean || keep.tensor().shape != x.tensor().shape)) {
      fail("'keep' is {} {}, but must be bool and have the shape of 'x', {}.", to_string(keep.tensor().dtype),
           to_string(keep.tensor().shape), to_string(x.tensor().shape));
    }
  }

  void check_beside_weight() const {
    check_weight(weight, bias);
    check_features(x, weight);
    if (weight.operand().continuation() != nullptr)
      fail<InvalidType>("'weight' is a concat, but must be one matrix. Give each part its own call.");
    if (const DType own = weight.operand().values().dtype; own != x.tensor().dtype && size_of(own) > 1) {
      fail<InvalidType>("'x' is {} and 'weight' is {}, but they must have one type. Convert one, or use autocast.",
                        to_string(x.tensor().dtype), to_string(own));
    }
    check_adapter(weight.sizes[0].value, weight.sizes[1].value);
  }

  void check_beside_result() const {
    if (!bias || x.sizes.empty() || bias.sizes.empty() ||
        bias.tensor().shape != shape_of(with_last(x.sizes, bias.sizes.back()))) {
      fail("'weight' is None, so 'bias' must be a layer's result, with the leading axes of 'x', {}.",
           to_string(x.tensor().shape));
    }
    check_adapter(bias.sizes.back().value, x.sizes.back().value);
  }

  void check_adapter(std::int64_t outputs, std::int64_t inputs) const {
    const Dims &down = a.tensor().shape, &up = b.tensor().shape;
    if (down.size() == 2 && down[1] == inputs && up == Dims{outputs, down[0]}) return;
    fail("'lora_a' is {} and 'lora_b' is {}, but for this layer they must be (rank, {}) and ({}, rank).",
         to_string(down), to_string(up), inputs, outputs);
  }

  const Argument &x, &weight, &a, &b, &bias, &scale, &keep;
};

/// An adapter's matrix in the layer's type. Its real values are `values` times a scale for each rank, if it has those.
struct Factor {
  TensorView values;
  std::optional<TensorView> scales = {};

  Factor transposed() const { return {values.transposed(), scales}; }
};

/// float16 lacks the range of an adapter, and of what passes through one. So each rank, along `rank_axis`, is scaled
/// by a power of two to a greatest magnitude from 1 to 2. What it is multiplied by is then no larger than its term.
Factor factor_of(Builder& builder, const TensorView& matrix, int rank_axis, DType dtype) {
  if (dtype != DType::float16 || element_count(matrix.shape) == 0)
    return {gradient::widened(builder, matrix, dtype).values()};
  const auto per_rank = [&] { return builder.empty(DType::float32, {matrix.shape[rank_axis]}); };
  const auto bits = [](TensorView tensor) {
    tensor.dtype = DType::int32;
    return tensor;
  };
  const TensorView largest = per_rank(), scales = per_rank(), inverses = per_rank();
  const Value x = input("x");
  builder.map(Epilogue({x}, {absmax(x, {{1 - rank_axis}})}, builder.name), {matrix}, {largest}, matrix.shape);
  builder.map(Epilogue::parse("e = minimum(maximum(x // 8388608, 64), 253); return e * 8388608, (254 - e) * 8388608",
                              builder.name),
              {bits(largest)}, {bits(scales), bits(inverses)}, largest.shape);
  const TensorView values = builder.empty(dtype, matrix.shape);
  builder.map("x * factor", {matrix, with_axis(inverses, 1 - rank_axis)}, values);
  return {values, scales};
}

/// A product whose epilogue is put together along with its arguments.
struct LoraProduct : Hidden::Backward {
  LoraProduct(const Operand& a, const Operand& b) { arguments.a = a, arguments.b = b; }

  Value times(const Value& value, std::string_view name, const std::optional<Input>& factor) {
    return factor ? value * take(name, *factor) : value;
  }
  Value plus(const Value& value, std::string_view name, const std::optional<Input>& term) {
    return term ? value + take(name, *term) : value;
  }
  void launch(Builder& builder) const { builder.product(Epilogue(names, values, builder.name), arguments); }
};

/// What both passes use.
class LoraPass {
 public:
  explicit LoraPass(Call& call)
      : builder_(call.builder),
        layer_(call),
        dtype_(layer_.x.tensor().dtype),
        wide_(dtype_ == DType::float16 ? DType::float32 : dtype_),
        x_(builder_.reshape(layer_.x.tensor(), as_rows(layer_.x.tensor().shape))),
        a_(factor_of(builder_, layer_.a.tensor(), 0, dtype_)),
        b_(factor_of(builder_, layer_.b.tensor(), 1, dtype_)),
        low_shape_{x_.shape[0], a_.values.shape[0]},
        kept_x_(x_) {
    if (layer_.scale) scale_ = layer_.scale.input();
    if (!layer_.keep) return;
    keep_ = builder_.reshape(layer_.keep.tensor(), x_.shape);
    kept_x_ = builder_.empty(dtype_, x_.shape);
    builder_.map("x * keep", {x_, *keep_}, kept_x_);
  }

  void forward(Call& call) {
    const Size& columns = layer_.b.sizes[0];
    const TensorView y = token_rows(call.layer_result(dtype_, with_last(layer_.x.sizes, columns)), layer_.x, columns);
    std::optional<TensorView> kept;
    if (call.is_training()) kept = call.kept(wide_, {count_of(layer_.x.sizes, 1), layer_.a.sizes[0]});
    LoraProduct down(kept_x_, a_.values.transposed());
    const Value low = down.times(down.times(acc(), "a_scales", a_.scales), "scale", scale_);
    const TensorView operand = finish_low(down, low, b_, kept);

    auto [product, sum] =
        with_term(x_, layer_.weight ? layer_.weight.transposed().value : std::nullopt, operand, b_.transposed(), {});
    if (layer_.bias) {
      sum = product.plus(sum, "bias",
                         layer_.weight ? layer_.bias.input() : builder_.reshape(layer_.bias.tensor(), y.shape));
    }
    product.store(sum, y);
    product.launch(builder_);
  }

  void backward(Call& call) {
    const TensorView given = cotangent_rows(call);
    const auto [dy, unit] = gradient::narrowed(builder_, given, dtype_);
    LoraProduct down(dy, b_.values);
    // The gradient of x·Aᵀ. The kept result has a cotangent only in a second derivative.
    const Value through_b = down.times(down.times(acc(), "b_scales", b_.scales), "unit", unit);
    const Value low = down.times(down.plus(through_b, "cotangent", call.cotangents[1]), "scale", scale_);
    const TensorView d_low = builder_.empty(wide_, low_shape_);

    if (const auto& target = layer_.x.gradient()) {
      of_x(dy, unit, finish_low(down, low, a_, d_low), *target);
    } else {
      down.store(low, d_low);
      down.launch(builder_);
    }
    if (const auto& target = layer_.a.gradient()) {
      const auto [values, scale] = gradient::narrowed(builder_, d_low, dtype_);
      gradient::multiply(builder_, values.transposed(), kept_x_, scale, *target);
    }
    if (const auto& target = layer_.b.gradient()) {
      auto [values, scale] = gradient::narrowed(builder_, call.results[1], dtype_);
      if (scale && unit) {
        const TensorView both = builder_.empty(DType::float32, {});
        builder_.map("first * second", {*scale, *unit}, both);
        scale = both;
      }
      gradient::multiply(builder_, dy.transposed(), values, scale ? scale : unit, *target);
    }
    if (const auto& target = layer_.weight.gradient()) gradient::multiply(builder_, dy.transposed(), x_, unit, *target);
    if (const auto& target = layer_.bias.gradient()) builder_.contribute(*target, call.cotangents[0].value_or(given));
  }

 private:
  /// Runs `product`, which stores `low` in `real` if that is given. Returns it as the operand beside `next.values`.
  TensorView finish_low(LoraProduct& product, const Value& low, const Factor& next,
                        const std::optional<TensorView>& real) {
    const bool is_operand = real && real->dtype == dtype_ && !next.scales;
    const TensorView operand = is_operand ? *real : builder_.padded(dtype_, low_shape_[0], low_shape_[1]);
    product.store(product.times(low, "next_scales", next.scales), operand);
    if (real && !is_operand) product.store(low, *real);
    product.launch(builder_);
    return operand;
  }

  /// The product for `input · weight · unit + (low · factor)⊙mask`, and that value. The second term is more K of the
  /// first if it can be. Otherwise it is stored, and the first adds it: it is the one that loses less by being rounded.
  std::pair<LoraProduct, Value> with_term(const TensorView& input, const std::optional<Operand>& weight,
                                          const TensorView& low, const Factor& factor,
                                          const std::optional<TensorView>& mask,
                                          const std::optional<TensorView>& unit = {}) {
    if (weight && work::is_plain(*weight) && weight->values().dtype == dtype_ && !mask && !unit)
      return {{concat(input, low, -1), concat(weight->values(), factor.values, -2)}, acc()};
    LoraProduct small(low, factor.values);
    const Value masked = small.times(acc(), "keep", mask);
    if (!weight) return {small, masked};
    const TensorView term = builder_.empty(unit ? DType::float32 : dtype_, {low.shape[0], factor.values.shape[1]});
    small.store(masked, term);
    small.launch(builder_);
    LoraProduct large(input, *weight);
    const Value sum = large.plus(large.times(acc(), "unit", unit), "term", term);
    return {large, sum};
  }

  void of_x(const TensorView& dy, const std::optional<TensorView>& unit, const TensorView& low,
            const TensorView& target) {
    auto [product, sum] = with_term(dy, layer_.weight.value, low, a_, keep_, unit);
    product.store(sum, builder_.place_for(target, x_.shape));
    gradient::multiply(builder_, Epilogue(product.names, product.values, builder_.name), product.arguments);
  }

  Builder& builder_;
  LoraArguments layer_;
  DType dtype_;
  /// Of the values at the rank that the adapters' gradients are made from.
  DType wide_;
  TensorView x_;
  Factor a_, b_;
  Dims low_shape_;
  /// With zeros where dropout leaves an element out.
  TensorView kept_x_;
  std::optional<TensorView> keep_ = {};
  std::optional<Input> scale_ = {};
};

class Lora final : public Rule {
 public:
  Lora() { parameters = {{"x", true}, {"weight", true}, {"lora_a"}, {"lora_b"}, {"bias"}, {"scale"}, {"keep"}}; }

  void forward(Call& call) const override {
    LoraArguments(call).check();
    LoraPass(call).forward(call);
  }

  void backward(Call& call) const override { LoraPass(call).backward(call); }
};

}  // namespace

RulePointer lora_rule(Fields& /*fields*/) { return std::make_unique<Lora>(); }

}  // namespace gemmsmith::recipes
