// `route`, `sort_by_expert` and `combine`.

#include "gradient/routing.hpp"

#include <cmath>

#include "core/fail.hpp"
#include "problem/ragged.hpp"
#include "recipes/rule.hpp"

namespace gemmsmith::recipes {
namespace {

class Route final : public Rule {
 public:
  explicit Route(Fields& fields)
      : top_k_(fields.number("top_k", 0, INT32_MAX).value_or(1)),
        options_{static_cast<Softmax>(choice_in(fields, "softmax", {"after", "before", "none"})),
                 flag_in(fields, "renormalize"),
                 flag_in(fields, "sigmoid"),
                 {},
                 fields.number("groups", INT32_MIN, INT32_MAX),
                 fields.number("top_groups", INT32_MIN, INT32_MAX),
                 static_cast<float>(real_in(fields, "scale").value_or(1))} {
    parameters = {{"logits"}, {"bias"}};
    if (options_.sigmoid) options_.softmax = Softmax::none;
    if (!std::isnormal(options_.scale)) fail("'scale' is {}, but must be finite and not 0.", options_.scale);
  }

  void forward(Call& call) const override {
    const Argument& logits = call.arguments[0];
    const Sizes sizes = with_last(logits.sizes, top_k_);
    const TensorView ids = call.result("'ids'", DType::int32, sizes);
    const TensorView weights = call.result("'weights'", DType::float32, sizes, {.is_differentiable = true});
    RouteOptions options = options_;
    if (const Argument& bias = call.arguments[1]) {
      if (!is_differentiable(bias.tensor().dtype))
        fail<InvalidType>("'bias' is {}, but must be of a float type.", to_string(bias.tensor().dtype));
      options.bias = bias.tensor();
      // A balancer may have changed the caller's by the time of the backward pass.
      if (call.is_training() || options.bias->dtype != DType::float32) {
        options.bias = call.for_backward(DType::float32, bias.sizes);
        call.builder.map("bias", {bias.tensor()}, *options.bias);
      }
    }
    call.builder.route(logits.tensor(), {ids, weights}, options);
  }

  void backward(Call& call) const override {
    const Argument& logits = call.arguments[0];
    const std::optional<TensorView>&cotangent = call.cotangents[1], &target = logits.gradient();
    RouteOptions options = options_;
    if (call.arguments[1]) options.bias = call.results[2];
    if (cotangent && target) gradient::of_route(call.builder, logits.tensor(), options, *cotangent, *target);
  }

 private:
  int top_k_;
  RouteOptions options_;
};

class Sort final : public Rule {
 public:
  explicit Sort(Fields& fields)
      : experts_(fields.number("num_experts", 1, problem::max_groups).value_or(1)),
        has_slots_(!flag_in(fields, "without_slots")) {
    parameters = {{"ids"}};
    has_backward = false;
  }

  void forward(Call& call) const override {
    const Argument& ids = call.arguments[0];
    const auto indices = [&](const char* name, const Sizes& sizes) { return call.result(name, DType::int32, sizes); };
    const SortedSlots out{indices("'offsets'", {experts_ + 1}), indices("'tokens'", {count_of(ids.sizes)}),
                          has_slots_ ? std::optional(indices("'slots'", {count_of(ids.sizes)})) : std::nullopt,
                          indices("'rows'", ids.sizes)};
    call.builder.add({ops::sorting(ids.tensor(), out)});
  }

 private:
  int experts_;
  bool has_slots_;
};

class Combine final : public Rule {
 public:
  Combine() { parameters = {{"y_rows"}, {"rows"}, {"weights"}}; }

  void forward(Call& call) const override {
    const Argument &y_rows = call.arguments[0], &rows = call.arguments[1];
    const TensorView out =
        call.layer_result(y_rows.tensor().dtype, with_last(rows.sizes, y_rows.sizes.empty() ? 0 : y_rows.sizes.back()));
    call.builder.combine(y_rows.tensor(), rows.tensor(), call.arguments[2].optional_tensor(), out);
  }

  void backward(Call& call) const override {
    const Argument &y_rows = call.arguments[0], &weights = call.arguments[2];
    const work::RowSumCall sum{
        {y_rows.tensor(), call.arguments[1].tensor(), weights.optional_tensor(), call.results[0]}};
    if (const std::optional<TensorView>& cotangent = call.cotangents[0])
      gradient::of_row_sum(call.builder, sum, *cotangent, y_rows.gradient(), weights.gradient());
  }
};

}  // namespace

RulePointer route_rule(Fields& fields) { return std::make_unique<Route>(fields); }
RulePointer sort_rule(Fields& fields) { return std::make_unique<Sort>(fields); }
RulePointer combine_rule(Fields& /*fields*/) { return std::make_unique<Combine>(); }

}  // namespace gemmsmith::recipes
