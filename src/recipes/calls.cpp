// The calls of the C++ API that take structs, as recipes.

#include "core/fail.hpp"
#include "core/in_call.hpp"
#include "epilogue/graph.hpp"
#include "gemmsmith/experts.hpp"
#include "gemmsmith/matmul.hpp"
#include "gemmsmith/quantize.hpp"
#include "ops/scratch.hpp"
#include "recipes/layers.hpp"

namespace gemmsmith {
namespace {

std::string fields_of(const Options& options) {
  constexpr std::string_view precisions[] = {"default", "fast", "tf32"};
  if (options.config.find_first_of(" \t") != std::string::npos)
    fail("'config' is {}, but no config has a space in its name. Use one that explain prints.",
         quoted_text(options.config));
  return fmt::format("precision={} batch_invariant={:d} zero_unused_rows={} trusts_offsets={:d} config={}{}",
                     precisions[static_cast<int>(options.precision)], options.batch_invariant,
                     options.zero_unused_rows.to_ulong(), options.trusts_offsets, options.config,
                     options.max_sms ? fmt::format(" max_sms={}", *options.max_sms) : "");
}

std::string_view name_of(GateLayout layout) { return layout == GateLayout::pairs ? "pairs" : "halves"; }

Work moe_work(const MoeArguments& layer, const MoeOptions& options) {
  const std::optional<Format> format = options.quantize_activations;
  if (options.fp8.find_first_of(" \t") != std::string::npos)
    fail("moe: 'fp8' is {}, but must be tensor, row or block.", quoted_text(options.fp8));
  const Recipe recipe(fmt::format(
      "moe {} {}{} gate_layout={} {}{} epilogue={}",
      fields_of(
          {.precision = options.precision, .max_sms = options.max_sms, .batch_invariant = options.batch_invariant}),
      options.fp8.empty() ? "" : "fp8=", options.fp8, name_of(options.gate_layout),
      format ? "quantize_activations=" : "", format ? to_string(*format) : "", options.activation.formula().text()));
  return {recipe,
          {layer.x, layer.routing.ids, layer.routing.weights, layer.w_in, layer.w_out, options.bias_in,
           options.bias_out, layer.residual},
          {layer.out}};
}

Work sort_work(const TensorView& ids, std::int64_t experts, const Tensors& outputs) {
  return {Recipe(fmt::format("sort_by_expert num_experts={} without_slots={:d}", experts, outputs.size() == 3)),
          {ids},
          outputs};
}

Work sort_work(const TensorView& ids, const SortedSlots& out) {
  // The job checks the offsets, which say how many experts there are.
  return sort_work(
      ids, 1,
      out.slots ? Tensors{out.offsets, out.tokens, out.slots, out.rows} : Tensors{out.offsets, out.tokens, out.rows});
}

Tensors tensors_of(const Quantized& x) {
  Tensors tensors = {x.values, x.scales};
  if (x.zero_point) tensors.push_back(x.zero_point);
  if (x.global_scale) tensors.push_back(x.global_scale);
  return tensors;
}

Work quantize_work(const TensorView& x, const Quantized& out, Scaling scaling) {
  if (out.fragment_order) fail("quantize: 'out' is in fragment order, but only pack writes that. Quantize, then pack.");
  const Recipe recipe(fmt::format("quantize format={} power_of_two={:d} zero_point={:d} global_scale={:d}{}",
                                  to_string(out.format()), scaling == Scaling::power_of_two, out.zero_point.has_value(),
                                  out.global_scale.has_value(),
                                  out.block ? fmt::format(" block=[{},{}]", out.block->rows, out.block->columns) : ""));
  if (scaling == Scaling::given) return {recipe, {x, out.scales, out.zero_point}, {out.values}};
  return {recipe, {x}, tensors_of(out)};
}

}  // namespace

void fused(const Epilogue& epilogue, const Arguments& arguments, const Options& options, Stream stream) {
  if (epilogue.graph().has_passes) {
    if (arguments.k_offsets_in_blocks)
      fail("{}: 'k_offsets_in_blocks' is true, but the epilogue takes several passes. Split it.", epilogue.name());
    Bundle bundle{arguments.a, arguments.b};
    bundle.leaves.insert(bundle.leaves.end(), arguments.inputs.begin(), arguments.inputs.end());
    for (const std::optional<TensorView>& indices : {arguments.offsets, arguments.k_offsets, arguments.gather})
      bundle.leaves.push_back(indices ? Leaf(*indices) : std::nullopt);
    if (arguments.inputs.size() != epilogue.inputs().size())
      fail("{}: got {} input(s), but the epilogue takes {}.", epilogue.name(), arguments.inputs.size(),
           epilogue.inputs().size());
    const Recipe recipe(fmt::format("product {} epilogue={}", fields_of(options), epilogue.text()));
    if (std::ssize(arguments.outputs) != epilogue.output_count())
      fail("{}: got {} output(s), but the epilogue has {}. Pass one for each.", epilogue.name(),
           arguments.outputs.size(), epilogue.output_count());
    Work(recipe, bundle, Tensors(arguments.outputs.begin(), arguments.outputs.end())).run(stream);
    return;
  }
  const Plan plan = Plan::cached(epilogue, arguments, options);
  ops::with_scratch(arguments.a.values().device, plan.workspace_bytes(), stream,
                    [&](std::span<std::byte> workspace) { plan.run(arguments, workspace, stream); });
}

Epilogue matmul_epilogue(const MatmulOptions& options) {
  return in_call("matmul", [&] {
    return recipes::layer_epilogue(
        "matmul", options.bias ? "bias" : "",
        {.layout = options.gate_layout, .accumulates = options.accumulate, .activation = options.activation});
  });
}

void matmul(const Operand& a, const Operand& b, const TensorView& out, const MatmulOptions& options, Stream stream) {
  const Recipe recipe(fmt::format("matmul {} gate_layout={} accumulate={:d} {}{}", fields_of(options.options),
                                  name_of(options.gate_layout), options.accumulate,
                                  options.activation ? "epilogue=" : "",
                                  options.activation ? options.activation->formula().text() : ""));
  Work(recipe, {a, b, options.bias, options.offsets, options.k_offsets, options.gather}, {out}).run(stream);
}

void route(const TensorView& logits, const Routing& out, const RouteOptions& options, Stream stream) {
  constexpr std::string_view modes[] = {"after", "before", "none"};
  std::string text =
      fmt::format("route softmax={} renormalize={:d} sigmoid={:d} scale={}", modes[static_cast<int>(options.softmax)],
                  options.renormalize, options.sigmoid, options.scale);
  if (options.groups) text += fmt::format(" groups={}", *options.groups);
  if (options.top_groups) text += fmt::format(" top_groups={}", *options.top_groups);
  Work(Recipe(text), {logits, options.bias}, {out.ids, out.weights}).run(stream);
}

void sort_by_expert(const TensorView& ids, const SortedSlots& out, Stream stream) { sort_work(ids, out).run(stream); }

void sort_by_expert(const TensorView& ids, const SortedSlots& out, std::span<std::byte> workspace, Stream stream) {
  sort_work(ids, out).run(workspace, stream);
}

std::size_t sort_by_expert_workspace_bytes(const TensorView& ids, std::int64_t experts) {
  return sort_work(ids, experts, {}).workspace_bytes();
}

void combine(const TensorView& y_rows, const TensorView& rows, const std::optional<TensorView>& weights,
             const TensorView& out, const CombineOptions& options, Stream stream) {
  Work(Recipe("combine " + fields_of({.max_sms = options.max_sms})), {y_rows, rows, weights}, {out}).run(stream);
}

void moe(const MoeArguments& arguments, const MoeOptions& options, Stream stream) {
  moe_work(arguments, options).run(stream);
}

void moe(const MoeArguments& arguments, const MoeOptions& options, std::span<std::byte> workspace, Stream stream) {
  moe_work(arguments, options).run(workspace, stream);
}

std::size_t moe_workspace_bytes(const MoeArguments& arguments, const MoeOptions& options) {
  return moe_work(arguments, options).workspace_bytes();
}

void quantize(const TensorView& x, const Quantized& out, Scaling scaling, Stream stream) {
  quantize_work(x, out, scaling).run(stream);
}

void quantize(const TensorView& x, const Quantized& out, Scaling scaling, std::span<std::byte> workspace,
              Stream stream) {
  quantize_work(x, out, scaling).run(workspace, stream);
}

std::size_t quantize_workspace_bytes(const TensorView& x, const Quantized& out, Scaling scaling) {
  return quantize_work(x, out, scaling).workspace_bytes();
}

void pack(const TensorView& b, const TensorView& out, Stream stream) { Work(Recipe("pack"), {b}, {out}).run(stream); }

void pack(const Quantized& b, const Quantized& out, Stream stream) {
  const auto refuse = [](std::string_view what) {
    fail("pack: 'out' differs from 'b' in {}, but packing changes only the layout. Give it the same.", what);
  };
  if (out.block != b.block) refuse("its block");
  if (out.zero_point.has_value() != b.zero_point.has_value()) refuse("whether it has a zero_point");
  if (out.global_scale.has_value() != b.global_scale.has_value()) refuse("whether it has a global_scale");
  Work(Recipe(out.fragment_order ? "pack fragment_order=1" : "pack"), {b}, tensors_of(out)).run(stream);
}

void dequantize(const Quantized& x, const TensorView& out, Stream stream) {
  Work(Recipe("dequantize"), {x}, {out}).run(stream);
}

}  // namespace gemmsmith
