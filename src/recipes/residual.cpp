#include "recipes/residual.hpp"

#include "core/fail.hpp"

namespace gemmsmith::recipes {
namespace {

/// x plus a linear layer of `branch`.
class ResidualLinear final : public Rule {
 public:
  explicit ResidualLinear(Fields& fields)
      : extras_(fields, parameters = {{"x"}, {"branch", true}, {"branch_weight", true}, {"branch_bias"}}, {"branch"}) {}

  void forward(Call& call) const override {
    const Argument& x = call.arguments[0];
    const TensorView rows = stream_rows(call.builder, x);
    adopt_weight(call);
    Branch::check(x, call.arguments[1], layer_of(call));
    const TensorView y = token_rows(call.layer_result(rows.dtype, x.sizes), x, x.sizes.back());
    Sum sum = branch_of(call).forward();
    sum.pass.store(sum.value + sum.pass.take("residual", rows), y);
    sum.run(call.builder);
  }

  void backward(Call& call) const override {
    const TensorView dy = cotangent_rows(call);
    adopt_weight(call);
    branch_of(call).backward(dy);
    if (const auto& target = call.arguments[0].gradient())
      call.builder.contribute(*target, call.cotangents[0].value_or(dy));
  }

 private:
  void adopt_weight(Call& call) const { extras_.fp8().adopt(call, 2, call.arguments[1].tensor().dtype); }
  LinearLayer layer_of(Call& call) const { return extras_.layer(call, 0, call.arguments[2], call.arguments[3]); }
  Branch branch_of(Call& call) const {
    Keeper keeper(call, 1);
    return {call.builder, call.arguments[1], layer_of(call), keeper};
  }

  Extras extras_;
};

}  // namespace

Branch::Branch(Builder& builder, const Argument& input, const LinearLayer& layer, Keeper& keeper)
    : builder_(builder),
      input_(input),
      rows_(stream_rows(builder, input)),
      shared_(builder, {layer}, input.sizes, rows_.dtype, keeper) {}

void Branch::check(const Argument& x, const Argument& input, const LinearLayer& layer) {
  check_layer(input, input.tensor().dtype, input.name, layer.weight, layer.bias);
  const Dims shape = shape_of(with_last(input.sizes, layer.weight.sizes[0]));
  if (shape != shape_of(x.sizes))
    fail("the product of 'branch' is {}, but is added to 'x', {}.", to_string(shape), to_string(shape_of(x.sizes)));
}

bool Branch::is_wanted() const {
  const LinearLayer& layer = shared_.layers()[0];
  return input_.is_wanted() || shared_.needs_input() || layer.bias.is_wanted() || layer.adapter.b.is_wanted();
}

Sum Branch::forward() {
  shared_.feed(rows_);
  Sum sum = shared_.products().front();
  sum.add_bias(shared_.layers()[0].bias);
  return sum;
}

void Branch::backward(const TensorView& given) {
  if (const auto& target = shared_.layers()[0].bias.gradient()) builder_.contribute(*target, given);
  const gradient::Narrowed dy = gradient::narrowed(builder_, given, rows_.dtype);
  Sum d = shared_.pull_to_input({dy});
  if (const auto& target = input_.gradient()) d.pass.store(d.value, builder_.place_for(*target, rows_.shape));
  d.run(builder_);
  shared_.pull_to_weights({dy}, rows_);
}

Residual::Residual(Builder& builder, const NormFields& fields, const Argument& weight, const Argument& epsilon,
                   DType dtype, const Sizes& sizes, Keeper& keeper)
    : builder_(builder) {
  if (!weight) return;
  z_ = keeper.next(dtype, sizes);
  squares_ = keeper.next(DType::float32, with_last(sizes, 1));
  norm_.emplace(fields, weight, epsilon, z_.tensor, squares_.tensor);
}

Sum Residual::forward(Sum z, const TensorView& stream) const {
  if (norm_) {
    const Value rounded = cast(z.value, z_.tensor.dtype);
    z.pass.store(rounded, z_.tensor);
    norm_->measure(z.pass, rounded);
    z.run(builder_);
    z = no_product(builder_, stream.shape);
    z.value = norm_->terms(z.pass).result();
  }
  z.value = z.value + z.pass.take("residual", stream);
  return z;
}

TensorView Residual::backward(const TensorView& dy) const {
  if (!norm_) return dy;
  const TensorView dz = builder_.empty(gradient_type(z_.tensor.dtype), dy.shape);
  norm_->pull_alone(builder_, dy, {{}, squares_.cotangent, {z_.cotangent}, dz});
  return dz;
}

RulePointer residual_linear_rule(Fields& fields) { return std::make_unique<ResidualLinear>(fields); }

}  // namespace gemmsmith::recipes
