// An expert layer: a sort, two ragged products and a combine, and before them perhaps the quantizing of x.

#include <algorithm>

#include "core/formats.hpp"
#include "gemmsmith/quantize.hpp"
#include "gradient/multiply.hpp"
#include "ops/call_checks.hpp"
#include "recipes/layers.hpp"
#include "recipes/moe_checks.hpp"

namespace gemmsmith::recipes {
namespace {

std::vector<Input> bias_inputs(const Argument& bias) {
  if (!bias) return {};
  return {bias.sizes.size() == 1 ? Input(bias.tensor()) : per_group(bias.tensor())};
}

/// The sum of a value over each expert's rows, or over all of them for a bias that the experts share.
Value bias_gradient(const Value& value, const Argument& bias) {
  return sum(value, {.axis = {-2}, .per_group = bias.sizes.size() == 2});
}

/// In blocks of this many columns, or with -1 by rows.
Quantized quantized_rows(Builder& builder, Format format, std::int64_t rows, std::int64_t columns, Block block) {
  const auto [sizes, kind] = quantized_layout({rows, columns}, format, block, 1);
  return {builder.padded(dtype_of(format), rows, columns),
          group_of(format) ? builder.padded(info_of(format).scales, rows, sizes[1].value)
                           : builder.empty(DType::float32, shape_of(sizes), kind.is_column_major),
          block};
}

Block activation_block(Format format) { return group_of(format).value_or(Block{1, 128}); }

Quantized quantized_x(Builder& builder, const MoeLayer& layer, Format format) {
  const bool in_blocks =
      group_of(format) || std::ranges::any_of(work::parts_of(layer.w_in.operand()), [](const Operand& part) {
        return part.quantized() != nullptr && part.quantized()->scales.shape.size() > 1 &&
               part.quantized()->scales.shape[-2] > 1;
      });
  const Quantized rows =
      quantized_rows(builder, format, layer.tokens, layer.hidden, in_blocks ? activation_block(format) : Block{1, -1});
  const TensorView x = reshaped(layer.x.tensor(), rows.values.shape).value_or(layer.x.tensor());
  const auto by_token = [&](const TensorView& matrix) {
    return builder.reshape(matrix, ops::with_last(x.shape, matrix.shape[1]));
  };
  builder.add({ops::quantizing(x, {by_token(rows.values), by_token(rows.scales), rows.block}, Scaling::fitted,
                               builder.options)});
  return rows;
}

/// The sorted slots that a backward pass needs, as views of two results. The second has a line for each other part.
SortedSlots order_in(const TensorView& offsets, const TensorView& lines, const MoeLayer& layer) {
  const auto line = [&](int index) { return sliced(without_axis(sliced(lines, 0, index, 1), 0), 0, 0, layer.slots); };
  return {offsets, line(0), line(1), reshaped(line(2), layer.ids.tensor().shape).value()};
}

/// Each expert's sum of outer products, for every part of a weight. Only the first operand can be gathered, so
/// `by_token` is that, and for a weight whose rows are not the token's features the result is transposed.
void weight_gradients(Builder& builder, const Argument& given, bool has_token_rows, const gradient::Narrowed& by_token,
                      const gradient::Narrowed& by_row, const work::Indices& indices) {
  const Argument weight = has_token_rows ? given : given.transposed();
  const int joint = work::joint_of(weight.operand());
  std::int64_t start = 0;
  for (std::size_t i = 0; const Operand& part : work::parts_of(weight.operand())) {
    const auto piece = [&](const TensorView& x, int axis) {
      return joint == axis ? sliced(x, 1, start, part.shape()[joint]) : x;
    };
    if (const std::optional<TensorView>& target = weight.gradients[i++])
      gradient::multiply(builder, piece(by_token.values, -2).transposed(), piece(by_row.values, -1), by_row.scale,
                         *target, indices);
    start += part.shape()[joint];
  }
}

class Moe final : public Rule {
 public:
  explicit Moe(Fields& fields) : format_(format_in(fields, "quantize_activations")), hidden_(fields, "swiglu") {
    parameters = {{"x", true}, {"ids"}, {"weights"}, {"w_in", true}, {"w_out", true}, {"bias_in"}, {"bias_out"}};
  }

  void forward(Call& call) const override {
    const MoeLayer layer(call, hidden_.activation.is_gated(), format_);
    Builder& builder = call.builder;
    builder.options.trusts_offsets = true;
    const DType dtype = layer.x.tensor().dtype;
    const TensorView y = call.layer_result(dtype, layer.x.sizes);
    ops::CallChecks("moe", std::array{ops::CallChecks::Argument{"'out'", &y}}, 1)
        .require_type(y, {DType::bfloat16, DType::float16, DType::float32});
    const TensorView out = token_rows(y, layer.x, layer.x.sizes.back());
    const auto indices = [&](const Dims& shape) { return builder.empty(DType::int32, shape); };
    SortedSlots order{indices({layer.experts + 1}), indices({layer.slots}), {}, indices(layer.ids.tensor().shape)};
    std::optional<TensorView> z;
    if (call.is_training()) {
      const Size slots = count_of(layer.ids.sizes);
      z = call.kept(hidden_.saved_type(dtype), {slots, layer.w_in.sizes[2]});
      const TensorView offsets = call.kept(DType::int32, {layer.w_in.sizes[0] + 1});
      order = order_in(offsets, call.kept(DType::int32, {3, slots.blocks(4, 4)}), layer);
    }

    const Operand x = format_ ? Operand(quantized_x(builder, layer, *format_))
                              : Operand(builder.reshape(layer.x.tensor(), out.shape));
    builder.add({ops::sorting(layer.ids.tensor(), order)});
    const Operand h =
        format_ ? Operand(quantized_rows(builder, *format_, layer.slots, layer.inner, activation_block(*format_)))
                : Operand(builder.padded(dtype, layer.slots, layer.inner));
    std::vector outputs = {h.values()};
    if (format_) outputs.push_back(h.quantized()->scales);
    if (z) outputs.push_back(*z);
    const Tail tail{hidden_.layout,     false,        format_, {activation_block(format_.value_or(Format::int8))},
                    hidden_.activation, z.has_value()};
    builder.product(layer_epilogue("moe", layer.bias_in ? "bias_in" : "", tail),
                    {x, layer.w_in.operand(), bias_inputs(layer.bias_in), outputs, order.offsets, {}, order.tokens});
    const TensorView y_rows = builder.padded(dtype, layer.slots, layer.hidden);
    builder.product(layer_epilogue("moe", layer.bias_out ? "bias_out" : "", {}),
                    {h, layer.w_out.operand(), bias_inputs(layer.bias_out), {y_rows}, order.offsets});
    const Dims by_token = as_rows(order.rows.shape);
    builder.combine(y_rows, builder.reshape(order.rows, by_token), builder.reshape(layer.weights.tensor(), by_token),
                    out);
  }

  void backward(Call& call) const override {
    const MoeLayer layer(call, hidden_.activation.is_gated(), format_);
    Builder& builder = call.builder;
    builder.options.trusts_offsets = true;
    const DType dtype = layer.x.tensor().dtype;
    const TensorView& z = call.results[1];
    const SortedSlots order = order_in(call.results[2], builder.reshape(call.results[3], call.results[3].shape), layer);
    const auto floats = [&](const Dims& shape) { return builder.empty(DType::float32, shape); };
    const auto [dy, dy_scale] = gradient::narrowed(builder, cotangent_rows(call), dtype);
    // `values.flatten()[indices]` times dy's scale, as a column, with 0 for an index of -1.
    const auto pick = [&, scale = dy_scale](const TensorView& values, const TensorView& indices,
                                            const TensorView& out) {
      const TensorView column =
          builder.reshape(values.dtype == DType::float64 ? builder.copy(values) : values, {layer.slots, 1});
      const TensorView rows = builder.reshape(indices, {layer.slots, 1});
      builder.combine(column, rows, scale ? std::optional(expanded(*scale, rows.shape)) : std::nullopt, out);
    };
    // Two or three products read dy by row, so one copy costs less than a gather in each.
    const TensorView dy_rows = builder.empty(dtype, {layer.slots, layer.hidden}), s = floats({layer.slots, 1});
    builder.combine(dy, with_axis(order.tokens, -1), {}, dy_rows);
    pick(layer.weights.tensor(), order.slots.value(), s);

    Hidden::Backward first;
    const TensorView wide = Hidden::place_of_gradient(call, z, dtype),
                     scaled_h = builder.empty(wide.dtype, {layer.slots, layer.inner});
    TensorView ds = floats({layer.slots});
    const Value weight = input("s");
    const auto [h, parts] = hidden_.pull_back(hidden_.activation, first, z, acc() * weight, call.cotangents[1]);
    first.take("s", s);
    const Value whole = hidden_.joined(parts);
    if (layer.x.is_wanted() || layer.w_in.is_wanted()) first.store(whole, wide);
    if (layer.w_out.is_wanted()) first.store(h * weight, scaled_h);
    if (layer.weights.is_wanted()) first.store(sum(h * acc(), {{-1}}), ds);
    if (const auto& target = layer.bias_in.gradient())
      first.store(bias_gradient(whole, layer.bias_in), builder.place_for(*target, target->shape));
    first.run(builder, dy_rows, work::transposed(layer.w_out.operand()), {}, order.offsets);

    Hidden::Backward biased;
    const Value by_row = biased.take("dy", dy_rows);
    if (layer.bias_out && layer.weights.is_wanted()) {
      const Value term = by_row * biased.take("bias_out", bias_inputs(layer.bias_out)[0]);
      const Value total = sum(term, {.axis = {-1}, .initial = biased.take("ds", ds)});
      biased.store(total, ds = floats({layer.slots}));
    }
    if (const auto& target = layer.bias_out.gradient())
      biased.store(bias_gradient(by_row * biased.take("s", s), layer.bias_out),
                   builder.place_for(*target, target->shape));
    if (!biased.values.empty())
      builder.map(Epilogue(biased.names, biased.values, "moe"), biased.arguments.inputs, biased.arguments.outputs,
                  dy_rows.shape, {order.offsets});

    // Each temporary is freed before the next is made, and the largest gradient comes last.
    weight_gradients(builder, layer.w_out, false, {dy_rows},
                     gradient::narrowed(builder, scaled_h, dtype, order.offsets), {.k_offsets = order.offsets});
    const gradient::Narrowed dz = gradient::narrowed(builder, wide, dtype, order.offsets);
    if (const auto& target = layer.x.gradient()) {
      const TensorView dx_rows =
          builder.empty(wide.dtype, dy_rows.shape);  // In float16, two experts' parts may cancel.
      gradient::multiply(builder, dz.values, work::transposed(layer.w_in.operand()), dz.scale, dx_rows,
                         {order.offsets});
      builder.combine(dx_rows, builder.reshape(order.rows, as_rows(order.rows.shape)), {},
                      builder.place_for(*target, dy.shape));
    }
    if (const auto& target = layer.weights.gradient())
      pick(ds, order.rows, builder.place_for(*target, {layer.slots, 1}));
    weight_gradients(builder, layer.w_in, true, {builder.reshape(layer.x.tensor(), dy.shape)}, dz,
                     {.k_offsets = order.offsets, .gather = order.tokens});
  }

 private:
  std::optional<Format> format_;
  Hidden hidden_;
};

}  // namespace

RulePointer moe_rule(Fields& fields) { return std::make_unique<Moe>(fields); }

}  // namespace gemmsmith::recipes
