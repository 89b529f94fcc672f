#include "recipes/moe_dispatch.hpp"

#include "problem/picks.hpp"
#include "work/runs.hpp"

namespace gemmsmith::recipes {

Input expert_bias(const Argument& bias) {
  return bias.sizes.size() == 1 ? Input(bias.tensor()) : per_group(bias.tensor());
}

bool Dispatch::skips_sort(const Builder& builder, const MoeLayer& layer, bool quantizes) {
  // Quantizing takes the rows of all experts.
  const std::int64_t most_tokens = quantizes ? 1 : 4;
  const auto is_one_launch = [&](const Argument& weight) {
    return !work::needs_runs({{}, {layer.x.tensor(), weight.operand()}, {}});
  };
  return layer.slots > 0 && layer.slots <= problem::most_picks && layer.tokens <= most_tokens && !builder.is_taped &&
         !builder.options.batch_invariant && is_one_launch(layer.w_in) && is_one_launch(layer.w_out);
}

void Dispatch::multiply_tokens(const Epilogue& epilogue, const Operand& x, const Operand& weight, const Argument& bias,
                               const std::vector<TensorView>& outputs) const {
  const std::optional<TensorView> gather = order_ ? std::optional(order_->tokens) : std::nullopt;
  multiply(epilogue, {.a = x, .b = weight, .outputs = outputs, .gather = gather}, bias);
}

void Dispatch::multiply_rows(const Epilogue& epilogue, const Operand& h, const Operand& weight, const Argument& bias,
                             const TensorView& y_rows) const {
  const Quantized* scaled = h.quantized();
  const TensorView values = by_expert(h.values());
  const Operand a = scaled != nullptr ? Operand(Quantized{values, by_expert(scaled->scales), scaled->block}) : values;
  multiply(epilogue, {.a = a, .b = weight, .outputs = {y_rows}}, bias);
}

void Dispatch::combine(const TensorView& y_rows, const TensorView& out) const {
  const auto by_token = [&](const TensorView& tensor) { return builder_.reshape(tensor, as_rows(tensor.shape)); };
  const TensorView weights = by_token(layer_.weights.tensor());
  const auto residual = layer_.residual ? std::optional(by_token(layer_.residual.tensor())) : std::nullopt;
  if (order_) return builder_.combine(y_rows, by_token(order_->rows), weights, out, residual);
  const TensorView of_first_token = without_axis(sliced(by_expert(y_rows), 1, 0, 1), 1);
  builder_.add({ops::combining(of_first_token, by_token(layer_.ids.tensor()), weights, out,
                               {.max_sms = builder_.options.max_sms}, residual, y_rows.strides[0])
                    .value()});
}

TensorView Dispatch::by_expert(const TensorView& matrix) const {
  if (order_) return matrix;
  const Dims strides = {layer_.tokens * matrix.strides[0], matrix.strides[0], matrix.strides[1]};
  return {matrix.data, matrix.dtype, {layer_.experts, layer_.tokens, matrix.shape[1]}, strides, matrix.device};
}

void Dispatch::multiply(const Epilogue& epilogue, Arguments arguments, const Argument& bias) const {
  if (order_) {
    arguments.offsets = order_->offsets;
    if (bias) arguments.inputs = {expert_bias(bias)};
    return builder_.product(epilogue, arguments);
  }
  if (bias) arguments.inputs = {with_axis(bias.tensor(), -2)};
  for (TensorView& output : arguments.outputs) output = by_expert(output);
  const TensorView picks = builder_.reshape(layer_.ids.tensor(), {layer_.slots});
  builder_.add({ops::multiplying(epilogue, arguments, builder_.options, picks),
                work::ProductCall{epilogue, arguments, builder_.options, false, picks}});
}

}  // namespace gemmsmith::recipes
