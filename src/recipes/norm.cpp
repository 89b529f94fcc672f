#include "recipes/norm.hpp"

#include "core/fail.hpp"

namespace gemmsmith::recipes {
namespace {

bool is_plain_float(DType dtype) {
  return dtype == DType::float32 || dtype == DType::bfloat16 || dtype == DType::float16;
}

Value row_sum(const Value& x) { return sum(x, {.axis = {-1}, .keepdims = true}); }

/// A norm with no product beside it, and a residual.
class RmsNorm final : public Rule {
 public:
  explicit RmsNorm(Fields& fields) : fields_(fields) {
    parameters = {{"x"}, {"norm_weight"}, {"epsilon"}, {"residual"}};
    if (fields_.product_dtype) fail("'product_dtype' is given, but this recipe has no product.");
  }

  void forward(Call& call) const override {
    const Argument &x = call.arguments[0], &residual = call.arguments[3];
    Builder& builder = call.builder;
    const TensorView rows = stream_rows(builder, x);
    if (residual && shape_of(residual.sizes) != shape_of(x.sizes))
      fail("'residual' is {}, but must match 'x', {}.", to_string(shape_of(residual.sizes)),
           to_string(shape_of(x.sizes)));
    const TensorView y = call.layer_result((residual ? residual : x).tensor().dtype, x.sizes);
    const Norm norm(fields_, call.arguments[1], call.arguments[2], rows,
                    call.for_backward(DType::float32, {count_of(x.sizes, 1), 1}));
    norm.measure(builder);
    Pass pass;
    const Value result = norm.terms(pass).result();
    pass.store(residual ? result + pass.take("residual", stream_rows(builder, residual)) : result,
               token_rows(y, x, x.sizes.back()));
    pass.map(builder, rows.shape);
  }

  void backward(Call& call) const override {
    const Argument& x = call.arguments[0];
    Builder& builder = call.builder;
    const TensorView rows = stream_rows(builder, x), dy = cotangent_rows(call);
    const Norm norm(fields_, call.arguments[1], call.arguments[2], rows, call.results[1]);
    if (const auto& target = call.arguments[3].gradient()) builder.contribute(*target, dy);
    Pass sums, last;
    const Norm::Terms terms = norm.terms(sums);
    const Value d = sums.take("dy", dy);
    norm.store_weight_gradient(builder, sums, terms, d);
    const TensorView overlap = norm.store_overlap(builder, sums, d * terms.result());
    sums.map(builder, rows.shape);
    if (const auto& target = x.gradient()) {
      const Norm::Terms again = norm.terms(last);
      last.store(norm.pull_back(last, again, last.take("dy", dy), overlap, call.cotangents[1]),
                 builder.place_for(*target, rows.shape));
      last.map(builder, rows.shape);
    }
  }

 private:
  NormFields fields_;
};

}  // namespace

NormFields::NormFields(Fields& fields) : adds_one(flag_in(fields, "adds_one")) {
  if (!fields.has("product_dtype")) return;
  const DType dtype = product_dtype.emplace(parse_dtype(fields.text("product_dtype")));
  if (!is_plain_float(dtype))
    fail<InvalidType>("'product_dtype' is {}, but must be float32, bfloat16 or float16.", to_string(dtype));
}

DType NormFields::product_type(const Argument& x, const Argument& weight) const {
  const DType own = weight.operand().values().dtype;
  return product_dtype.value_or(is_plain_float(own) ? own : x.tensor().dtype);
}

Norm::Norm(const NormFields& fields, const Argument& weight, const Argument& epsilon, const TensorView& x,
           const TensorView& squares)
    : adds_one_(fields.adds_one), weight_(weight), epsilon_(epsilon), x_(x), squares_(squares) {
  if (weight.tensor().shape != Dims{x.shape[-1]}) {
    fail("{} is {}, but needs one value for each of the {} features that it scales.", weight.name,
         to_string(weight.tensor().shape), x.shape[-1]);
  }
  if (!epsilon.number) fail<InvalidType>("{} must be a number.", epsilon.name);
}

Value Norm::factor(Pass& pass) const {
  const Value mean =
      pass.take("squares", squares_) * (1.0 / static_cast<double>(std::max<std::int64_t>(x_.shape[-1], 1)));
  return rsqrt(mean + pass.take("epsilon", epsilon_.input()));
}

Value Norm::gain(Pass& pass) const {
  const Value weight = pass.take("norm_weight", weight_.tensor());
  return adds_one_ ? weight + 1.0 : weight;
}

Norm::Terms Norm::terms(Pass& pass) const { return {pass.take("x", x_), factor(pass), gain(pass)}; }

Norm::Folded Norm::fold(Builder& builder, DType dtype, Pass& pass, const Value& value,
                        const std::function<void()>& run) const {
  pass.store(row_sum(value * value), squares_);
  // x·γ may overflow or vanish in float16, where x·r·γ does not.
  if (dtype == DType::float16) {
    run();
    return {result(builder, dtype)};
  }
  const TensorView operand = builder.empty(dtype, x_.shape);
  pass.store(value * gain(pass), operand);
  run();
  return {operand, this};
}

Norm::Folded Norm::fold(Builder& builder, DType dtype) const {
  Pass pass;
  return fold(builder, dtype, pass, pass.take("x", x_), [&] { pass.map(builder, x_.shape); });
}

void Norm::measure(Builder& builder) const {
  Pass pass;
  const Value x = pass.take("x", x_);
  pass.store(row_sum(x * x), squares_);
  pass.map(builder, x_.shape);
}

TensorView Norm::result(Builder& builder, DType dtype) const {
  const TensorView out = builder.empty(dtype, x_.shape);
  Pass pass;
  pass.store(terms(pass).result(), out);
  pass.map(builder, x_.shape);
  return out;
}

void Norm::store_weight_gradient(Builder& builder, Pass& pass, const Terms& terms, const Value& d) const {
  const std::optional<TensorView>& target = weight_.gradient();
  if (!target) return;
  ReductionOptions rows;
  for (int axis = -x_.shape.size(); axis < -1; ++axis) rows.axis.push_back(axis);
  pass.store(sum(d * terms.unit(), rows), builder.place_for(*target, target->shape));
}

TensorView Norm::store_overlap(Builder& builder, Pass& pass, const Value& products) const {
  const TensorView overlap = builder.empty(DType::float32, squares_.shape);
  pass.store(row_sum(products), overlap);
  return overlap;
}

Value Norm::pull_back(Pass& pass, const Terms& terms, const Value& d, const TensorView& overlap,
                      const std::optional<TensorView>& cotangent) const {
  const Value mean =
      pass.take("overlap", overlap) * (1.0 / static_cast<double>(std::max<std::int64_t>(x_.shape[-1], 1)));
  const Value dx = terms.factor * (d * terms.gain - terms.unit() * mean);
  return cotangent ? dx + terms.x * (pass.take("dsquares", *cotangent) * 2.0) : dx;
}

TensorView stream_rows(Builder& builder, const Argument& x) {
  const TensorView& tensor = x.tensor();
  if (!is_plain_float(tensor.dtype))
    fail<InvalidType>("{} is {}, but must be float32, bfloat16 or float16.", x.name, to_string(tensor.dtype));
  if (tensor.shape.empty()) fail("{} has no axes, but must end in one of features.", x.name);
  return builder.reshape(tensor, as_rows(tensor.shape));
}

RulePointer rms_norm_rule(Fields& fields) { return std::make_unique<RmsNorm>(fields); }

}  // namespace gemmsmith::recipes
