// `product`, and `matmul` and `linear`, which build its epilogue.

#include "recipes/product.hpp"

#include <algorithm>

#include "core/fail.hpp"
#include "core/formats.hpp"
#include "problem/validated.hpp"
#include "recipes/layers.hpp"
#include "work/runs.hpp"

namespace gemmsmith::recipes {
namespace {

/// Whether an epilogue can apply the scales of an input as it reads the values.
bool scales_in_place(const epilogue::Graph& graph, int input, const Quantized& tensor) {
  const auto is_whole = [](std::int64_t size) { return size == 1 || size == -1; };
  const int rank = std::max(tensor.scales.shape.size(), tensor.zero_point.value_or(TensorView()).shape.size());
  // A seed, an initial value and a given scale have to be inputs as they stand.
  const auto takes_as_it_is = [&](const epilogue::Node& node) {
    const bool is_function = node.operation.kind == epilogue::Operation::Kind::function ||
                             node.operation.kind == epilogue::Operation::Kind::join;
    return !is_function && node.operands.size() > 1 && graph.expanded.nodes[node.operands[1]].input == input;
  };
  return !has_groups(tensor.format()) && rank <= tensor.values.shape.size() &&
         std::ranges::none_of(graph.expanded.nodes, takes_as_it_is) &&
         (!tensor.block || (is_whole(tensor.block->rows) && is_whole(tensor.block->columns)));
}

/// Has a `Quantized` input stand for its real values: the epilogue scales it if it can, or else a job before it does.
void use_real_inputs(Builder& builder, Roles& roles) {
  const auto is_quantized = [](const Argument& x) {
    return x.value && x.value->quantized() && !x.value->sparse() && !x.value->continuation();
  };
  if (std::ranges::none_of(roles.inputs, is_quantized)) return;
  const epilogue::Graph& graph = roles.epilogue.graph();
  std::vector<Value> names, values;
  for (const std::string& name : graph.inputs) names.push_back(values.emplace_back(input(name)));
  const auto another = [&](const TensorView& tensor) {
    std::string name = fmt::format("scaling{}", names.size());
    while (std::ranges::count(graph.inputs, name) != 0) name += '_';
    roles.inputs.push_back({.value = tensor, .sizes = Sizes(tensor.shape.begin(), tensor.shape.end())});
    return names.emplace_back(input(name));
  };
  for (int i = 0; i < std::ssize(values); ++i) {
    if (!is_quantized(roles.inputs[i])) continue;
    const Quantized tensor = *roles.inputs[i].value.value().quantized();
    const bool has_room = names.size() + (tensor.zero_point ? 2 : 1) <= epilogue::max_inputs;
    const bool is_scaled = has_room && !roles.inputs[i].is_per_group && scales_in_place(graph, i, tensor);
    roles.inputs[i].value = is_scaled ? tensor.values : builder.dequantize(tensor, DType::float32);
    if (is_scaled && tensor.zero_point) values[i] = values[i] - another(*tensor.zero_point);
    if (is_scaled) values[i] = values[i] * another(tensor.scales);
  }
  roles.epilogue = Epilogue(names, roles.epilogue.apply(acc(), values), graph.name);
}

class ProductRule : public Rule {
 public:
  void forward(Call& call) const override {
    Roles roles = roles_of(call);
    use_real_inputs(call.builder, roles);
    forward_product(call, roles);
  }

  void backward(Call& call) const override {
    Roles roles = roles_of(call);
    use_real_inputs(call.builder, roles);
    backward_product(call, roles);
  }

 private:
  virtual Roles roles_of(const Call& call) const = 0;
};

class Fused final : public ProductRule {
 public:
  explicit Fused(Fields& fields)
      : epilogue_(Epilogue::parse(fields.has("epilogue") ? fields.text("epilogue") : "acc", fields.call())) {
    parameters = {{"a", true}, {"b", true}};
    for (const std::string& input : epilogue_.inputs()) parameters.push_back({input});
    parameters.insert(parameters.end(), {{"offsets"}, {"k_offsets"}, {"gather"}});
  }

 private:
  Roles roles_of(const Call& call) const override {
    const std::vector<Argument>& x = call.arguments;
    return {epilogue_, x[0], x[1], {x.begin() + 2, x.end() - 3}, x.end()[-3], x.end()[-2], x.back()};
  }

  Epilogue epilogue_;
};

class Matmul : public ProductRule {
 public:
  explicit Matmul(Fields& fields)
      : tail_{.layout = gate_layout_in(fields),
              .accumulates = flag_in(fields, "accumulate"),
              .format = format_in(fields, "format"),
              .quantizing = {.block = fields.block("block"), .symmetric = !flag_in(fields, "zero_point")},
              .activation = activation_in(fields)} {
    parameters = {{"a", true}, {"b", true}, {"bias"}, {"offsets"}, {"k_offsets"}, {"gather"}};
    layer_epilogue("matmul", "", tail_);
  }

 protected:
  Roles with_bias(const Call& call, const Argument& a, const Argument& b, const Argument& bias) const {
    Roles roles{layer_epilogue(call.stage.name, bias ? "bias" : "", tail_), a, b, {}};
    if (bias) roles.inputs.push_back(bias);
    if (!tail_.accumulates) return roles;
    const std::optional<TensorView> out = call.given.empty() ? std::nullopt : call.given[0];
    if (!out) fail("'accumulate' is true, but there is no 'out' to add into. Pass one.");
    roles.inputs.push_back({.value = *out, .sizes = Sizes(out->shape.begin(), out->shape.end())});
    return roles;
  }

 private:
  Roles roles_of(const Call& call) const override {
    const std::vector<Argument>& x = call.arguments;
    Argument bias = x[2];
    bias.is_per_group = bias.is_per_group || (x[3] && bias.sizes.size() == 2);
    Roles roles = with_bias(call, x[0], x[1], bias);
    roles.offsets = x[3], roles.k_offsets = x[4], roles.gather = x[5];
    return roles;
  }

  Tail tail_;
};

class Linear final : public Matmul {
 public:
  explicit Linear(Fields& fields) : Matmul(fields) { parameters = {{"x", true}, {"weight", true}, {"bias"}}; }

 private:
  Roles roles_of(const Call& call) const override {
    const Argument &x = call.arguments[0], &weight = call.arguments[1], &bias = call.arguments[2];
    check_weight(weight, bias);
    check_features(x, weight);
    return with_bias(call, x, weight.transposed(), bias);
  }
};

}  // namespace

work::ProductCall Roles::call(const Options& options) const {
  Arguments arguments{a.operand(),
                      b.operand(),
                      {},
                      {},
                      offsets.optional_tensor(),
                      k_offsets.optional_tensor(),
                      gather.optional_tensor()};
  for (const Argument& input : inputs) arguments.inputs.push_back(input.input());
  return {epilogue, arguments, options};
}

gradient::Targets Roles::targets() const {
  gradient::Targets targets{a.gradients, b.gradients, {}};
  for (const Argument& input : inputs) targets.inputs.push_back(input.gradient());
  return targets;
}

Sizes Roles::output_sizes(const problem::Shapes& shapes, int output) const {
  Sizes sizes(shapes.batch.size(), 1);
  const auto take_batch = [&](const Sizes& own, int matrix_axes) {
    for (int axis = -1; axis >= -std::min<int>(shapes.batch.size(), static_cast<int>(own.size()) - matrix_axes);
         --axis) {
      if (sizes.end()[axis].value == 1) sizes.end()[axis] = own.end()[axis - matrix_axes];
    }
  };
  if (shapes.ragged) {
    sizes[0] = (offsets ? offsets : k_offsets).sizes[0] + -1;
  } else {
    take_batch(a.sizes, 2), take_batch(b.sizes, 2);
    for (int i = 0; i < std::ssize(inputs); ++i) {
      if (epilogue.reads_elementwise(i)) take_batch(inputs[i].sizes, shapes.rank() - shapes.batch.size());
    }
  }
  if (shapes.has_rows) sizes.push_back(gather && !k_offsets ? gather.sizes[0] : a.sizes.end()[-2]);
  if (shapes.has_columns) {
    const int quarters = shapes.widths.outputs[output], whole = gemmsmith::epilogue::product_width;
    const Size& n = b.sizes.back();
    sizes.push_back(quarters >= whole ? n * (quarters / whole) : n.blocks(whole / quarters));
  }
  Sizes left;
  for (int axis = 0; axis < std::ssize(sizes); ++axis) {
    if ((shapes.reductions[output].dropped >> axis & 1) == 0)
      left.push_back(shapes.reduces(output, axis) ? 1 : sizes[axis]);
  }
  return left;
}

void forward_product(Call& call, const Roles& roles) {
  if (roles.epilogue.graph().has_parts) return forward_in_parts(call, roles);
  if (roles.epilogue.graph().has_passes) return forward_in_passes(call, roles);
  work::ProductCall product = roles.call(call.stage.options);
  const problem::Shapes shapes = problem::infer_shapes(product.epilogue.graph(), product.arguments);
  for (int i = 0; const OutputSpec& spec : infer_outputs(product.epilogue, product.arguments))
    product.arguments.outputs.push_back(
        add_product_result(call, roles.epilogue, roles.output_sizes(shapes, i++), spec.dtype));
  if (call.is_training()) {
    const gradient::ProductDerivative derivative(product, roles.targets());
    const int count = product.epilogue.output_count();
    product.epilogue = derivative.forward();
    if (product.epilogue.output_count() > count) {
      const problem::Shapes more = problem::infer_shapes(product.epilogue.graph(), product.arguments);
      product.arguments.outputs.push_back(call.kept(derivative.saved_type(), roles.output_sizes(more, count)));
      product.options.zero_unused_rows[count] = true;
    }
  }
  for (int i = 0; const std::vector<int>& roots : find_in_place(product, !call.given.empty()))
    call.outputs[i++].in_place = roots;
  call.builder.product(product.epilogue, product.arguments, product.options);
}

void backward_product(Call& call, const Roles& roles) {
  if (roles.epilogue.graph().has_parts) return backward_in_parts(call, roles);
  if (roles.epilogue.graph().has_passes) return backward_in_passes(call, roles);
  work::ProductCall product = roles.call(call.stage.options);
  product.arguments.outputs.assign(call.results.begin(), call.results.begin() + product.epilogue.output_count());
  gradient::ProductDerivative(product, roles.targets()).backward(call.builder, call.results, call.cotangents);
}

TensorView add_product_result(Call& call, const Epilogue& epilogue, const Sizes& real, DType dtype) {
  const int index = static_cast<int>(call.outputs.size());
  const std::string name = epilogue.output_count() == 1 ? "'out'" : fmt::format("'out[{}]'", index);
  for (const QuantizedOutput& each : epilogue.quantized_outputs()) {
    if (index != each.values && index != each.scales && index != each.zero_point) continue;
    const auto [sizes, kind] = quantized_layout(real, each.format, each.block, index - each.values);
    return call.result(name, dtype, sizes, kind);
  }
  return call.result(name, dtype, real, {.is_differentiable = true}, /*takes_out_dtype=*/true);
}

std::vector<std::vector<int>> find_in_place(const work::ProductCall& product, bool has_given_outputs) {
  const Problem problem(product.epilogue, work::as_one_launch(product.arguments), product.options);
  std::vector<std::vector<int>> roots(product.arguments.outputs.size());
  for (int output = 0; has_given_outputs && output < std::ssize(roots); ++output) {
    for (int input = 0; const Input& given : product.arguments.inputs) {
      const int position = input++;
      if (given.tensor() == nullptr) continue;
      Arguments together = product.arguments;
      together.outputs[output].data = given.tensor()->data;
      if (problem::is_in_place(problem.validated(), together, position, output))
        roots[output].push_back(work::root_of(given.tensor()->data));
    }
  }
  return roots;
}

RulePointer product_rule(Fields& fields) { return std::make_unique<Fused>(fields); }
RulePointer matmul_rule(Fields& fields) { return std::make_unique<Matmul>(fields); }
RulePointer linear_rule(Fields& fields) {
  return fields.has("fp8") ? fp8_linear_rule(fields) : std::make_unique<Linear>(fields);
}

}  // namespace gemmsmith::recipes
