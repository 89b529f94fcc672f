#include "recipes/fp8_experts.hpp"

#include "gradient/multiply.hpp"

namespace gemmsmith::recipes {
namespace {

std::vector<TensorView> masters_of(const Argument& weight) {
  std::vector<TensorView> masters;
  for (const Operand& part : work::parts_of(weight.master.value())) masters.push_back(part.values());
  return masters;
}

/// The gradient of a product with `weight`. Its columns are only for that one's own gradient.
Fp8Copies filled(Fp8Copies copies, const Argument& weight) {
  copies.place_rows();
  if (weight.is_wanted()) copies.place_columns();
  return copies.fill();
}

}  // namespace

ExpertsInFp8::ExpertsInFp8(Builder& own, const Fp8& fp8, const MoeLayer& layer, Keeper keeper)
    : builder(own),
      w_in(builder, fp8, masters_of(layer.w_in), keeper),
      w_out(builder, fp8, masters_of(layer.w_out), keeper),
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
  const TensorView rows = builder.reshape(order.rows, as_rows(order.rows.shape));
  const TensorView choices = builder.empty(DType::float32, {x.shape[0], 1});
  const TensorView live = builder.empty(DType::int32, choices.shape);
  builder.map(Epilogue::parse("sum(where(rows >= 0, 1.0, 0.0), axis=-1, keepdims=True)", builder.name), {rows},
              {choices}, rows.shape);
  builder.map("where(choices > 0, row(), -1)", {choices}, live);
  const std::optional<TensorView> gather = groups != nullptr ? std::optional(order.tokens) : std::nullopt;
  return {builder, fp8_, kind, {x}, {.live = without_axis(live, 1), .gather = gather, .groups = groups}};
}

Fp8Copies ExpertsInFp8::of_rows(Fp8Copies::Kind kind, const std::vector<TensorView>& parts, const SortedSlots& order,
                                const PaddedGroups* groups) const {
  const TensorView live = builder.reshape(order.rows, order.tokens.shape);
  return {builder, fp8_, kind, parts, {.live = live, .groups = groups}};
}

ExpertGradientsInFp8::ExpertGradientsInFp8(ExpertsInFp8& experts, const MoeLayer& layer, const SortedSlots& order,
                                           const TensorView& dy)
    : experts_(experts),
      layer_(layer),
      order_(order),
      groups_(experts.builder, order.offsets, layer.slots),
      dy_(filled(experts.of_tokens(Fp8Copies::Kind::gradient, dy, order, &groups_), layer.w_out)) {}

void ExpertGradientsInFp8::pull(const TensorView& scaled_h, const TensorView& dz, const TensorView& x,
                                const std::function<void(const Operand&, const Operand&)>& pull_to_x) {
  pull_to_weight(layer_.w_out, experts_.of_rows(Fp8Copies::Kind::activation, {scaled_h}, order_, &groups_), dy_);
  std::vector<TensorView> parts = masters_of(layer_.w_in);
  for (std::int64_t start = 0; TensorView& part : parts) {
    part = sliced(dz, 1, start, part.shape[2]);
    start += part.shape[1];
  }
  const Fp8Copies copies = filled(experts_.of_rows(Fp8Copies::Kind::gradient, parts, order_, &groups_), layer_.w_in);
  pull_to_x(copies.by_rows(), experts_.w_in.backward());
  pull_to_weight(layer_.w_in, experts_.of_tokens(Fp8Copies::Kind::activation, x, order_, &groups_), copies);
}

void ExpertGradientsInFp8::pull_to_weight(const Argument& weight, Fp8Copies input, const Fp8Copies& dz) const {
  if (weight.is_wanted()) input.place_columns().fill();
  for (std::size_t i = 0; i < weight.gradients.size(); ++i) {
    if (const std::optional<TensorView>& target = weight.gradients[i])
      gradient::multiply(experts_.builder, input.by_columns(0), work::transposed(dz.by_columns(i)), {}, *target,
                         groups_.indices());
  }
}

}  // namespace gemmsmith::recipes
