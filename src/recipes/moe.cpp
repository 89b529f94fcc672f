// An expert layer: two products and a combine, and before them perhaps the quantizing of x.

#include <algorithm>

#include "core/fail.hpp"
#include "core/formats.hpp"
#include "epilogue/graph.hpp"
#include "gemmsmith/quantize.hpp"
#include "gradient/multiply.hpp"
#include "ops/call_checks.hpp"
#include "recipes/fp8_experts.hpp"
#include "recipes/moe_dispatch.hpp"

namespace gemmsmith::recipes {
namespace {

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
  explicit Moe(Fields& fields)
      : format_(format_in(fields, "quantize_activations")),
        hidden_(fields, "swiglu"),
        fp8_(fields, parameters = {{"x", true},
                                   {"ids"},
                                   {"weights"},
                                   {"w_in", true},
                                   {"w_out", true},
                                   {"bias_in"},
                                   {"bias_out"},
                                   {"residual"}}) {
    const auto is_row = [](const epilogue::Node& node) {
      return node.operation.kind == epilogue::Operation::Kind::row;
    };
    if (std::ranges::any_of(hidden_.activation.formula().graph().expanded.nodes, is_row))
      fail("'activation' uses row(), but a token's row depends on the other tokens and their experts. Leave it out.");
  }

  void forward(Call& call) const override {
    const MoeLayer layer = layer_of(call);
    Builder& builder = call.builder;
    builder.options.trusts_offsets = true;
    if (!call.is_training() && !fp8_) builder.other_jobs = at_other_tokens(call, layer);
    const DType dtype = layer.x.tensor().dtype;
    const TensorView y = call.layer_result(dtype, layer.x.sizes);
    ops::CallChecks("moe", std::array{ops::CallChecks::Argument{"'out'", &y}}, 1)
        .require_type(y, {DType::bfloat16, DType::float16, DType::float32});
    const TensorView out = token_rows(y, layer.x, layer.x.sizes.back());
    std::optional<ExpertsInFp8> fp8 = ExpertsInFp8::of(call, fp8_, layer);
    const auto indices = [&](const Dims& shape) { return builder.empty(DType::int32, shape); };
    std::optional<SortedSlots> order;
    std::optional<TensorView> z;
    if (call.is_training()) {
      const Size slots = count_of(layer.ids.sizes);
      z = call.kept(hidden_.saved_type(dtype), {slots, layer.w_in.sizes[2]});
      const TensorView offsets = call.kept(DType::int32, {layer.w_in.sizes[0] + 1});
      order = order_in(offsets, call.kept(DType::int32, {3, slots.blocks(4, 4)}), layer);
    } else if (fp8 || !Dispatch::skips_sort(builder, layer, format_.has_value())) {
      order = {indices({layer.experts + 1}), indices({layer.slots}), {}, indices(layer.ids.tensor().shape)};
    }

    const TensorView& given = layer.x.tensor();
    Operand x = format_ ? Operand(quantized_x(builder, layer, *format_)) : builder.reshape(given, as_rows(given.shape));
    if (order) builder.add({ops::sorting(layer.ids.tensor(), *order)});
    if (fp8) x = fp8->of_tokens(Fp8Copies::Kind::activation, x.values(), order.value()).place_rows().fill().by_rows();

    const Dispatch dispatch(builder, layer, order);
    Operand h =
        activate(builder, layer, dispatch, x, fp8 ? work::joined(fp8->w_in.forward(), -1) : layer.w_in.operand(), z,
                 fp8 && fp8_.recipe() == Fp8::Recipe::block);
    if (fp8 && h.quantized() == nullptr)
      h = fp8->of_rows(Fp8Copies::Kind::activation, {h.values()}, order.value()).place_rows().fill().by_rows();
    const TensorView y_rows = builder.padded(dtype, dispatch.rows(), layer.hidden);
    dispatch.multiply_rows(layer_epilogue("moe", layer.bias_out ? "bias_out" : "", {}), h,
                           fp8 ? fp8->w_out.forward().front() : layer.w_out.operand(), layer.bias_out, y_rows);
    dispatch.combine(y_rows, out);
  }

  void backward(Call& call) const override {
    const MoeLayer layer = layer_of(call);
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
    // Two products read dy by row. A copy's cost does not grow with their width, but that of their gathers does.
    constexpr std::int64_t widest_gather = 1536;
    const bool copies_dy = layer.inner > widest_gather || layer.bias_out;
    const std::optional<TensorView> gather_dy = copies_dy ? std::nullopt : std::optional(order.tokens);
    const TensorView dy_rows = copies_dy ? builder.empty(dtype, {layer.slots, layer.hidden}) : dy;
    if (copies_dy) builder.combine(dy, with_axis(order.tokens, -1), {}, dy_rows);
    const TensorView s = floats({layer.slots, 1});
    pick(layer.weights.tensor(), order.slots.value(), s);
    if (const auto& target = layer.residual.gradient(); target && call.cotangents[0])
      builder.contribute(*target, call.cotangents[0].value());
    std::optional<ExpertsInFp8> fp8 = ExpertsInFp8::of(call, fp8_, layer);
    std::optional<ExpertGradientsInFp8> in_fp8;
    if (fp8) in_fp8.emplace(*fp8, layer, order, dy);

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
    if (!fp8) first.arguments.gather = gather_dy;
    first.run(builder, in_fp8 ? Operand(in_fp8->dy_rows()) : dy_rows,
              fp8 ? fp8->w_out.backward() : work::transposed(layer.w_out.operand()), {}, order.offsets);

    Hidden::Backward biased;
    const Value by_row = biased.take("dy", dy_rows);
    if (layer.bias_out && layer.weights.is_wanted()) {
      const Value term = by_row * biased.take("bias_out", expert_bias(layer.bias_out));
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
    const auto pull_to_x = [&](const Operand& dz, const Operand& weight, const std::optional<TensorView>& scale) {
      const std::optional<TensorView>& target = layer.x.gradient();
      if (!target) return;
      // In float16, two experts' parts may cancel.
      const TensorView dx_rows = builder.empty(wide.dtype, {layer.slots, layer.hidden});
      gradient::multiply(builder, dz, weight, scale, dx_rows, {order.offsets});
      builder.combine(dx_rows, builder.reshape(order.rows, as_rows(order.rows.shape)), {},
                      builder.place_for(*target, dy.shape));
    };
    if (const auto& target = layer.weights.gradient())
      pick(ds, order.rows, builder.place_for(*target, {layer.slots, 1}));
    const auto x = [&] { return builder.reshape(layer.x.tensor(), dy.shape); };
    if (in_fp8) return in_fp8->pull(scaled_h, wide, x(), [&](const auto& dz, const auto& b) { pull_to_x(dz, b, {}); });
    weight_gradients(builder, layer.w_out, false, {dy_rows},
                     gradient::narrowed(builder, scaled_h, dtype, order.offsets),
                     {.k_offsets = order.offsets, .gather = gather_dy});
    const gradient::Narrowed dz = gradient::narrowed(builder, wide, dtype, order.offsets);
    pull_to_x(dz.values, work::transposed(layer.w_in.operand()), dz.scale);
    weight_gradients(builder, layer.w_in, true, {x()}, dz, {.k_offsets = order.offsets, .gather = order.tokens});
  }

 private:
  MoeLayer layer_of(Call& call) const {
    if (fp8_ && format_)
      fail("both 'fp8' and 'quantize_activations' are given, but only one can quantize. Leave one out.");
    for (const std::size_t weight : {3, 4}) fp8_.adopt(call, weight, call.arguments[0].tensor().dtype);
    return {call, hidden_.activation.is_gated(), format_};
  }

  /// A layer takes other kernels at a few tokens than at many.
  ops::OtherJobs at_other_tokens(const Call& call, const MoeLayer& layer) const {
    const std::int64_t top_k = layer.ids.sizes.back().value;
    const auto make = [this, &stage = call.stage, builder = call.builder, arguments = call.arguments] {
      Builder own = builder;
      for (const std::int64_t tokens : {1, 2, 3, 4, 64}) {
        Call other{own, stage, arguments};
        // x, ids, weights and residual.
        for (const std::size_t i : {0, 1, 2, 7}) {
          Argument& each = other.arguments[i];
          if (!each) continue;
          each.sizes = {tokens, each.sizes.back().value};
          each.value = own.empty(each.tensor().dtype, shape_of(each.sizes));
        }
        forward(other);
      }
      std::vector<ops::Job> jobs;
      jobs.reserve(own.steps.size());
      for (const work::Step& step : own.steps) jobs.push_back(step.job);
      return jobs;
    };
    return {
        fmt::format("{} {} {} {} {} {} {}", call.stage.serial, to_string(layer.x.tensor().dtype),
                    to_string(layer.w_in.operand().values().dtype), layer.experts, layer.hidden, layer.inner, top_k),
        make};
  }

  /// Runs the first product, and returns the second's operand. `z` gets the pre-activation. Of the scales for training
  /// in fp8, only those of blocks can be found within a tile.
  Operand activate(Builder& builder, const MoeLayer& layer, const Dispatch& dispatch, const Operand& x,
                   const Operand& weight, const std::optional<TensorView>& z, bool has_fp8_blocks) const {
    const std::optional<Format> format = has_fp8_blocks ? Format::float8_e4m3fn : format_;
    const QuantizeOptions quantizing{activation_block(format.value_or(Format::int8)), has_fp8_blocks};
    const Operand h =
        format ? Operand(quantized_rows(builder, *format, dispatch.rows(), layer.inner, activation_block(*format)))
               : Operand(builder.padded(layer.x.tensor().dtype, dispatch.rows(), layer.inner));
    std::vector outputs = {h.values()};
    if (format) outputs.push_back(h.quantized()->scales);
    if (z) outputs.push_back(*z);
    const Tail tail{hidden_.layout, false, format, quantizing, hidden_.activation, z.has_value()};
    dispatch.multiply_tokens(layer_epilogue("moe", layer.bias_in ? "bias_in" : "", tail), x, weight, layer.bias_in,
                             outputs);
    return h;
  }

  std::optional<Format> format_;
  Hidden hidden_;
  Fp8 fp8_;
};

}  // namespace

RulePointer moe_rule(Fields& fields) { return std::make_unique<Moe>(fields); }

}  // namespace gemmsmith::recipes
