// Runs the passes of an epilogue, forward and backward.

#include <algorithm>
#include <ranges>

#include "problem/tensor_checks.hpp"
#include "recipes/pass_plan.hpp"

namespace gemmsmith::recipes {
namespace {

/// In training, the call's results are its outputs, the stored tensors, and what the product's derivative saves.
class Passes {
 public:
  Passes(Call& call, const Roles& roles) : call_(call), builder_(call.builder), plan_(plan_passes(builder_, roles)) {
    for (const PassPlan::Pass& pass : plan_.passes) {
      if (!is_wanted(plan_.roles_of(builder_, pass))) continue;
      for (const PassPlan::Target& target : pass.targets) {
        if (target.stored < 0) continue;
        PassPlan::Stored& stored = plan_.stored[target.stored];
        if (!is_differentiable(stored.dtype)) continue;
        stored.gradient = builder_.empty(DType::float32, stored.tensor.shape);
        builder_.root(*stored.gradient).is_gradient = true;
      }
    }
  }

  void forward() {
    add_results();
    for (const PassPlan::Pass& pass : plan_.passes) {
      const Roles roles = plan_.roles_of(builder_, pass);
      work::ProductCall product = call_of(pass, roles);
      if (pass.multiplies && is_wanted(roles)) keep_product(roles, product);
      allow_in_place(pass, product);
      builder_.product(product.epilogue, product.arguments, product.options);
    }
  }

  void backward() {
    outputs_.assign(call_.results.begin(), call_.results.begin() + std::ssize(plan_.outputs));
    std::size_t next = outputs_.size();
    for (PassPlan::Stored& stored : plan_.stored) {
      const std::optional<TensorView>& cotangent = call_.cotangents[next];
      if (cotangent && stored.gradient) builder_.contribute(*stored.gradient, *cotangent);
      stored.tensor = call_.results[next++];
    }
    for (const PassPlan::Pass& pass : std::views::reverse(plan_.passes)) {
      const Roles roles = plan_.roles_of(builder_, pass);
      if (!is_wanted(roles)) continue;
      const work::ProductCall product = call_of(pass, roles);
      std::vector<TensorView> results = product.arguments.outputs;
      Tensors cotangents;
      for (const PassPlan::Target& target : pass.targets) {
        const std::optional<TensorView> found = cotangent_of(target);
        const Dims& shape = results[cotangents.size()].shape;
        cotangents.push_back(found ? std::optional(builder_.reshape(*found, shape)) : std::nullopt);
      }
      if (pass.multiplies && next < call_.results.size()) {
        results.push_back(call_.results[next]);
        cotangents.push_back(call_.cotangents[next]);
      }
      if (std::ranges::any_of(cotangents, [](const auto& x) { return x.has_value(); }))
        gradient::ProductDerivative(product, roles.targets()).backward(builder_, results, cotangents);
    }
  }

 private:
  static bool is_wanted(const Roles& roles) {
    return roles.a.is_wanted() || roles.b.is_wanted() || std::ranges::any_of(roles.inputs, &Argument::is_wanted);
  }

  std::optional<TensorView> cotangent_of(const PassPlan::Target& target) const {
    if (target.output >= 0) return call_.cotangents[target.output];
    const std::optional<TensorView>& gradient = plan_.stored[target.stored].gradient;
    return gradient && builder_.root(*gradient).is_written ? gradient : std::nullopt;
  }

  void add_results() {
    // Only its pass knows the types and shapes of a quantization's parts.
    std::vector<std::optional<OutputSpec>> parts(plan_.outputs.size());
    for (const PassPlan::Pass& pass : plan_.passes) {
      const std::vector<OutputSpec> specs = specs_of(plan_.roles_of(builder_, pass));
      for (std::size_t i = 0; i < specs.size(); ++i) {
        if (pass.epilogue.graph().outputs[i].expression().operation.kind == epilogue::Operation::Kind::quantize)
          parts[pass.targets[i].output] = specs[i];
      }
    }
    for (const auto& [dtype, sizes] : plan_.outputs) {
      const std::optional<OutputSpec>& part = parts[outputs_.size()];
      outputs_.push_back(add_product_result(call_, plan_.whole.epilogue, sizes, part ? part->dtype : dtype));
      problem::check_output(builder_.name, call_.outputs.back().name, outputs_.back(),
                            part ? part->shape : shape_of(sizes));
    }
    if (!call_.is_training()) return;
    for (PassPlan::Stored& stored : plan_.stored) stored.tensor = call_.kept(stored.dtype, stored.sizes);
  }

  static std::vector<OutputSpec> specs_of(const Roles& roles) {
    return infer_outputs(roles.epilogue, roles.call({}).arguments);
  }

  work::ProductCall call_of(const PassPlan::Pass& pass, const Roles& roles) const {
    work::ProductCall product = roles.call(call_.stage.options);
    if (!pass.multiplies) product.options.config.clear();
    product.options.zero_unused_rows.reset();
    for (std::size_t i = 0; const OutputSpec& spec : specs_of(roles)) {
      const auto [output, stored] = pass.targets[i];
      const TensorView& tensor = output >= 0 ? outputs_[output] : plan_.stored[stored].tensor;
      product.arguments.outputs.push_back(reshaped(tensor, spec.shape).value());
      product.options.zero_unused_rows[i++] =
          roles.offsets && (output < 0 || call_.stage.options.zero_unused_rows[output]);
    }
    return product;
  }

  void keep_product(const Roles& roles, work::ProductCall& product) {
    const gradient::ProductDerivative derivative(product, roles.targets());
    const int count = product.epilogue.output_count();
    product.epilogue = derivative.forward();
    if (product.epilogue.output_count() == count) return;
    const problem::Shapes shapes = problem::infer_shapes(product.epilogue.graph(), product.arguments);
    product.arguments.outputs.push_back(call_.kept(derivative.saved_type(), roles.output_sizes(shapes, count)));
    product.options.zero_unused_rows[count] = true;
  }

  /// An output may overwrite only an input that no later pass reads.
  void allow_in_place(const PassPlan::Pass& pass, const work::ProductCall& product) {
    for (const Input& input : product.arguments.inputs) {
      if (input.tensor() == nullptr) continue;
      for (Output& earlier : call_.outputs) std::erase(earlier.in_place, work::root_of(input.tensor()->data));
    }
    const std::vector<std::vector<int>> roots = find_in_place(product, !call_.given.empty());
    for (std::size_t i = 0; i < pass.targets.size(); ++i) {
      if (pass.targets[i].output >= 0) call_.outputs[pass.targets[i].output].in_place = roots[i];
    }
  }

  Call& call_;
  Builder& builder_;
  PassPlan plan_;
  std::vector<TensorView> outputs_;
};

}  // namespace

void forward_in_passes(Call& call, const Roles& roles) { Passes(call, roles).forward(); }
void backward_in_passes(Call& call, const Roles& roles) { Passes(call, roles).backward(); }

}  // namespace gemmsmith::recipes
