#include "recipes/norm.hpp"

#include "core/fail.hpp"

namespace gemmsmith::recipes {
namespace {

/// An epilogue has few inputs, so more are first added up.
constexpr std::size_t most_overlaps = 3;

Value total_of(Pass& pass, const std::vector<TensorView>& overlaps) {
  Value total = pass.take("overlap", overlaps.front());
  for (std::size_t i = 1; i < overlaps.size(); ++i) total = total + pass.take("overlap", overlaps[i]);
  return total;
}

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
    Pass pass;
    const Value result = norm.measured_terms(pass).result();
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
    const std::optional<TensorView>& target = x.gradient();
    norm.pull_alone(
        builder, dy,
        {{}, call.cotangents[1], {}, target ? std::optional(builder.place_for(*target, rows.shape)) : std::nullopt});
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
           const TensorView& squares, std::optional<int> outer_axis)
    : adds_one_(fields.adds_one), weight_(weight), epsilon_(epsilon), x_(x), squares_(squares) {
  if (outer_axis) axes_ = {*outer_axis, -1};
  for (const int axis : axes_) span_.push_back(x.shape[axis]);
  if (weight.tensor().shape != Dims{element_count(span_)}) {
    fail("{} is {}, but needs one value for each of the {} features that it scales.", weight.name,
         to_string(weight.tensor().shape), element_count(span_));
  }
  if (!epsilon.number) fail<InvalidType>("{} must be a number.", epsilon.name);
}

Value Norm::mean(const Value& total) const {
  return total * (1.0 / static_cast<double>(std::max<std::int64_t>(element_count(span_), 1)));
}

Value Norm::row_sum(const Value& value) const { return sum(value, {.axis = axes_, .keepdims = true}); }

Value Norm::factor(Pass& pass, const Value& squares) const {
  return rsqrt(mean(squares) + pass.take("epsilon", epsilon_.input()));
}

Value Norm::gain(Pass& pass) const {
  TensorView view = reshaped(weight_.tensor(), span_).value();
  while (view.shape.size() < -axes_.front()) view = with_axis(view, 1);
  const Value weight = pass.take("norm_weight", view);
  return adds_one_ ? weight + 1.0 : weight;
}

Norm::Terms Norm::terms(Pass& pass) const { return {pass.take("x", x_), factor(pass), gain(pass)}; }

Norm::Terms Norm::measured_terms(Pass& pass) const {
  const Value x = pass.take("x", x_);
  return {x, factor(pass, pass.reuse(row_sum(x * x), squares_)), gain(pass)};
}

void Norm::fold(Builder& builder, SharedInput& input, Pass& pass, const Value& value,
                const std::function<void()>& run) const {
  measure(pass, value);
  if (input.takes_factor())
    return input.feed(pass, value * gain(pass), run, [*this](Pass& later) { return factor(later); });
  run();
  Pass second;
  input.feed(second, terms(second).result(), [&] { second.map(builder, x_.shape); });
}

void Norm::store_weight_gradient(Builder& builder, Pass& pass, const Terms& terms, const Value& d) const {
  const std::optional<TensorView>& target = weight_.gradient();
  if (!target) return;
  ReductionOptions rows;
  for (int axis = -x_.shape.size(); axis < -1; ++axis) {
    if (axis != axes_.front()) rows.axis.push_back(axis);
  }
  pass.store(sum(d * terms.unit(), rows), builder.place_for(*target, span_));
}

TensorView Norm::store_overlap(Builder& builder, Pass& pass, const Value& products) const {
  const TensorView overlap = builder.empty(DType::float32, squares_.shape);
  pass.store(row_sum(products), overlap);
  return overlap;
}

Value Norm::found_overlap(Builder& builder, Pass& pass, const Terms& terms, const Value& d) const {
  return pass.reuse(row_sum(d * terms.result()), builder.empty(DType::float32, squares_.shape));
}

Value Norm::pull_back(Pass& pass, const Terms& terms, const Value& d, const Value& overlap,
                      const std::optional<TensorView>& cotangent) const {
  const Value dx = terms.factor * (d * terms.gain - terms.unit() * mean(overlap));
  return cotangent ? dx + terms.x * (pass.take("dsquares", *cotangent) * 2.0) : dx;
}

void Norm::store_gradient(Pass& pass, const Terms& terms, const Value& d, const Pull& pull) const {
  if (!pull.dx) return;
  Value dx = pull_back(pass, terms, d, total_of(pass, pull.overlaps), pull.of_squares);
  for (const std::optional<TensorView>& other : pull.others) {
    if (other) dx = dx + pass.take("other", *other);
  }
  pass.store(dx, *pull.dx);
}

void Norm::pull_alone(Builder& builder, const TensorView& dy, Pull pull) const {
  Pass sums, last;
  const Terms first = terms(sums), again = terms(last);
  const Value d = sums.take("dy", dy);
  store_weight_gradient(builder, sums, first, d);
  pull.overlaps = {store_overlap(builder, sums, d * first.result())};
  sums.map(builder, x_.shape);
  store_gradient(last, again, last.take("dy", dy), pull);
  last.map(builder, x_.shape);
}

TensorView Norm::pull_through(Builder& builder, const SharedInput& input, Sum d, Pull pull) const {
  const bool is_late = pull.dx && pull.overlaps.empty();
  if (!pull.overlaps.empty()) std::ranges::copy(input.kept_overlaps(), std::back_inserter(pull.overlaps));
  if (pull.overlaps.size() > most_overlaps) {
    Pass pass;
    const Value total = total_of(pass, pull.overlaps);
    pull.overlaps = {builder.empty(DType::float32, squares_.shape)};
    pass.store(total, pull.overlaps.front());
    pass.map(builder, squares_.shape);
  }

  const TensorView result = builder.empty(input.dtype(), x_.shape);
  const TensorView stored = builder.empty(gradient_type(input.dtype()), x_.shape);
  const Terms first = terms(d.pass);
  if (is_late) {
    d.pass.store(d.value, stored);
    pull.overlaps = {store_overlap(builder, d.pass, d.value * first.result())};
  } else {
    store_gradient(d.pass, first, d.value, pull);
  }
  store_weight_gradient(builder, d.pass, first, d.value);
  const bool multiplies = !d.pass.values.empty();
  if (multiplies && input.needs_input()) d.pass.store(first.result(), result);
  d.run(builder);

  Pass last;
  const Terms again = terms(last);
  if (is_late) store_gradient(last, again, last.take("d", stored), pull);
  if (!multiplies) last.store(again.result(), result);
  last.map(builder, x_.shape);
  return result;
}

RulePointer rms_norm_rule(Fields& fields) { return std::make_unique<RmsNorm>(fields); }

}  // namespace gemmsmith::recipes
