// `linear` with the field `fp8`.

#include "core/fail.hpp"
#include "recipes/shared_input.hpp"

namespace gemmsmith::recipes {
namespace {

class Fp8Linear final : public Rule {
 public:
  explicit Fp8Linear(Fields& fields) : fp8_(fields, parameters = {{"x", true}, {"weight", true}, {"bias"}}) {
    if (fields.has("activation") || fields.has("epilogue")) hidden_.emplace(fields, "relu");
  }

  void forward(Call& call) const override {
    const Argument &x = call.arguments[0], &weight = call.arguments[1], &bias = call.arguments[2];
    Builder& builder = call.builder;
    const TensorView rows = stream_rows(builder, x);
    fp8_.adopt(call, 1, rows.dtype);
    check_layer(x, rows.dtype, x.name, weight, bias);
    const Size columns = hidden_ && hidden_->activation.is_gated() ? weight.sizes[0].blocks(2) : weight.sizes[0];
    const TensorView y = token_rows(call.layer_result(rows.dtype, with_last(x.sizes, columns)), x, columns);
    auto [z, input] = parts_of(call);
    input.feed(rows);
    Sum sum = input.products().front();
    sum.add_bias(bias);
    const auto activated = [&](const Hidden& own) {
      return own.activation.apply(own.activation.arguments_in(sum.value, own.layout));
    };
    sum.pass.store(hidden_ ? activated(*hidden_) : sum.value, y);
    if (hidden_ && call.is_training()) sum.pass.store(sum.value, z.tensor);
    sum.run(builder);
  }

  void backward(Call& call) const override {
    const Argument& x = call.arguments[0];
    Builder& builder = call.builder;
    const TensorView rows = stream_rows(builder, x);
    fp8_.adopt(call, 1, rows.dtype);
    auto [z, input] = parts_of(call);
    TensorView given = cotangent_rows(call);
    if (hidden_) {
      Pass pass;
      const Value dy = pass.take("dy", given);
      const Value dz = hidden_->joined(hidden_->pull_back(hidden_->activation, pass, z.tensor, dy, z.cotangent).second);
      const Dims shape = std::exchange(given, Hidden::place_of_gradient(call, z.tensor, rows.dtype)).shape;
      pass.store(dz, given);
      pass.map(builder, shape);
    }
    if (const auto& target = call.arguments[2].gradient()) builder.contribute(*target, given);
    const gradient::Narrowed dz = gradient::narrowed(builder, given, rows.dtype);
    Sum dx = input.pull_to_input({dz});
    if (const auto& target = x.gradient()) dx.pass.store(dx.value, builder.place_for(*target, rows.shape));
    dx.run(builder);
    input.pull_to_weights({dz}, rows);
  }

 private:
  std::pair<Kept, SharedInput> parts_of(Call& call) const {
    static const auto& none = *new Argument;
    const Argument &x = call.arguments[0], &weight = call.arguments[1];
    const DType dtype = x.tensor().dtype;
    Keeper keeper(call, 1);
    const Kept z = hidden_ ? keeper.next(hidden_->saved_type(dtype), {count_of(x.sizes, 1), weight.sizes[0]}) : Kept();
    const LinearLayer layer{
        .weight = weight, .bias = call.arguments[2], .adapter = {none, none, none, none}, .fp8 = &fp8_};
    return {z, SharedInput(call.builder, {layer}, x.sizes, dtype, keeper, SharedInput::Keeps::fp8_input)};
  }

  Fp8 fp8_;
  std::optional<Hidden> hidden_;
};

}  // namespace

RulePointer fp8_linear_rule(Fields& fields) { return std::make_unique<Fp8Linear>(fields); }

}  // namespace gemmsmith::recipes
