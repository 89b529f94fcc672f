#include "recipes/fp8_experts.hpp"

#include "gradient/multiply.hpp"

namespace gemmsmith::recipes {
namespace {

std::vector<TensorView> masters_of(const Argument& weight) {
  std::vector<TensorView> masters;
  for (const Operand& part : work::parts_of(weight.master.value())) masters.push_back(part.values());
  return masters;
}

}  // namespace

ExpertsInFp8::ExpertsInFp8(Builder& builder, const Fp8& fp8, const MoeLayer& layer, Keeper keeper)
    : w_in(builder, fp8, masters_of(layer.w_in), keeper),
      w_out(builder, fp8, masters_of(layer.w_out), keeper),
      builder_(builder),
      fp8_(fp8) {}

std::optional<ExpertsInFp8> ExpertsInFp8::of(Call& call, const Fp8& fp8, const MoeLayer& layer) {
  const bool suits = layer.w_in.master && work::joint_of(*layer.w_in.master) == -1 && layer.w_out.master &&
                     layer.w_out.master->continuation() == nullptr;
  if (!suits || !fp8.takes(call, layer.slots, layer.w_in.sizes[2].value + layer.inner, layer.hidden, layer.experts))
    return std::nullopt;
  return ExpertsInFp8(call.builder, fp8, layer, Keeper(call, 0));
}

Fp8Copies ExpertsInFp8::of_tokens(Fp8Copies::Kind kind, const TensorView& x, const SortedSlots& order,
                                  const PaddedGroups* groups) const {
  // A token with no expert may hold anything, and must not reach another's scale.
  const TensorView rows = builder_.reshape(order.rows, as_rows(order.rows.shape));
  const TensorView is_live = builder_.empty(DType::float32, {x.shape[0], 1});
  builder_.map(Epilogue::parse("sum(where(rows >= 0, 1.0, 0.0), axis=-1, keepdims=True)", builder_.name), {rows},
               {is_live}, rows.shape);
  const std::optional<TensorView> gather = groups != nullptr ? std::optional(order.tokens) : std::nullopt;
  return {builder_, fp8_, kind, {x}, {.is_live = is_live, .gather = gather, .groups = groups}};
}

Fp8Copies ExpertsInFp8::of_rows(const TensorView& x, const SortedSlots& order, const PaddedGroups* groups) const {
  return {builder_, fp8_, Fp8Copies::Kind::activation, {x}, {.offsets = order.offsets, .groups = groups}};
}

Fp8Copies ExpertsInFp8::of_dz(const TensorView& dz, const Argument& weight, const SortedSlots& order,
                              const PaddedGroups& groups) const {
  std::vector<TensorView> parts = masters_of(weight);
  for (std::int64_t start = 0; TensorView& part : parts) {
    part = sliced(dz, 1, start, part.shape[2]);
    start += part.shape[1];
  }
  return {builder_, fp8_, Fp8Copies::Kind::gradient, parts, {.offsets = order.offsets, .groups = &groups}};
}

void ExpertsInFp8::pull_to_weight(const Argument& weight, const Fp8Copies& input, const Fp8Copies& dz,
                                  const PaddedGroups& groups) const {
  for (std::size_t i = 0; i < weight.gradients.size(); ++i) {
    if (const std::optional<TensorView>& target = weight.gradients[i])
      gradient::multiply(builder_, input.by_columns(0), work::transposed(dz.by_columns(i)), {}, *target,
                         groups.indices());
  }
}

}  // namespace gemmsmith::recipes
