// A linear layer with a low-rank term: y = x·Wᵀ + bias + scale·(x⊙keep)·Aᵀ·Bᵀ. Without W, the bias is the result of a
// layer that has run by itself.

#include "core/fail.hpp"
#include "recipes/shared_input.hpp"

namespace gemmsmith::recipes {
namespace {

class Lora final : public Rule {
 public:
  Lora() { parameters = {{"x", true}, {"weight", true}, {"lora_a"}, {"lora_b"}, {"bias"}, {"scale"}, {"keep"}}; }

  void forward(Call& call) const override {
    const Argument &x = call.arguments[0], &weight = call.arguments[1], &bias = call.arguments[4];
    Builder& builder = call.builder;
    check(x, weight, bias);
    const Size& columns = weight ? weight.sizes.front() : bias.sizes.back();
    const TensorView y = token_rows(call.layer_result(x.tensor().dtype, with_last(x.sizes, columns)), x, columns);
    SharedInput layer = layer_of(call);
    layer.feed(stream_rows(builder, x));
    Sum sum = layer.products().front();
    if (bias)
      sum.value = sum.value + sum.pass.take("bias", weight ? bias.input() : builder.reshape(bias.tensor(), y.shape));
    sum.pass.store(sum.value, y);
    sum.run(builder);
  }

  void backward(Call& call) const override {
    const Argument& x = call.arguments[0];
    Builder& builder = call.builder;
    SharedInput layer = layer_of(call);
    const TensorView given = cotangent_rows(call), rows = stream_rows(builder, x);
    const gradient::Narrowed dy = gradient::narrowed(builder, given, rows.dtype);
    Sum dx = layer.pull_to_input({dy});
    if (const auto& target = x.gradient()) dx.pass.store(dx.value, builder.place_for(*target, rows.shape));
    dx.run(builder);
    layer.pull_to_weights({dy}, rows);
    if (const auto& target = call.arguments[4].gradient())
      builder.contribute(*target, call.cotangents[0].value_or(given));
  }

 private:
  static SharedInput layer_of(Call& call) {
    const std::vector<Argument>& all = call.arguments;
    Keeper keeper(call, 1);
    return {call.builder,
            {{all[1], all[4], {all[2], all[3], all[5], all[6]}}},
            all[0].sizes,
            all[0].tensor().dtype,
            keeper};
  }

  static void check(const Argument& x, const Argument& weight, const Argument& bias) {
    check_floats(x);
    if (weight) return check_layer(x, x.tensor().dtype, x.name, weight, bias);
    if (!bias || x.sizes.empty() || bias.sizes.empty() ||
        bias.tensor().shape != shape_of(with_last(x.sizes, bias.sizes.back()))) {
      fail("'weight' is None, so 'bias' must be a layer's result, with the leading axes of 'x', {}.",
           to_string(x.tensor().shape));
    }
  }
};

}  // namespace

RulePointer lora_rule(Fields& /*fields*/) { return std::make_unique<Lora>(); }

}  // namespace gemmsmith::recipes
