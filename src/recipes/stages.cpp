#include "recipes/stages.hpp"

#include <algorithm>

#include "core/fail.hpp"
#include "gradient/tape.hpp"
#include "problem/tensor_checks.hpp"
#include "recipes/rule.hpp"

namespace gemmsmith::recipes {
namespace {

using work::Planned;
using work::Stage;

const TensorView* tensor_in(const Leaf& leaf) { return leaf ? leaf->tensor() : nullptr; }

/// Runs the stages of one recipe. The leaves of each start with those of the stage within it.
class Stages {
 public:
  Stages(Planned& planned, std::string_view forms) : planned_(planned), builder_(planned.builder), forms_(forms) {}

  std::vector<Output> run(const Stage& stage, std::span<const Leaf> leaves, const Tensors& given) {
    if (stage.inner) return backward(stage, leaves, given);
    Call call =
        call_of(stage, leaves, gradients_of(stage.kept_for.empty() ? stage.wanted : stage.kept_for, leaves, {}, {}));
    call.given = given;
    stage.rule->forward(call);
    return call.outputs;
  }

 private:
  Call call_of(const Stage& stage, std::span<const Leaf> leaves, const Tensors& gradients) {
    Call call{builder_, stage,
              work::arguments_of(forms_, leaves, gradients, stage.rule->parameters, planned_.leaf_names)};
    const auto first = std::ranges::find_if(leaves, tensor_in) - leaves.begin();
    for (std::size_t i = 0; i < leaves.size(); ++i) {
      if (const TensorView* tensor = tensor_in(leaves[i]))
        problem::check_tensor(stage.name, planned_.leaf_names[i], *tensor, builder_.device, planned_.leaf_names[first]);
    }
    return call;
  }

  /// Memory for the gradient of each leaf that is wanted.
  Tensors gradients_of(const std::vector<bool>& wanted, std::span<const Leaf> leaves,
                       const std::vector<bool>& column_major, const Tensors& given) {
    Tensors gradients(leaves.size());
    for (std::size_t i = 0; i < leaves.size(); ++i) {
      const TensorView* leaf = tensor_in(leaves[i]);
      const std::optional<TensorView> own = i < given.size() ? given[i] : std::nullopt;
      if (!is_set(wanted, i) && own) fail("leaf {} has an output, but its gradient is not wanted.", i);
      if (!is_set(wanted, i)) continue;
      if (leaf == nullptr || !is_differentiable(leaf->dtype))
        fail("the gradient of leaf {} is wanted, but only tensors of floats of 16 bits or more have one.", i);
      if (own) problem::check_output(builder_.name, fmt::format("the gradient of leaf {}", i), *own, leaf->shape);
      const DType dtype = leaf->dtype == DType::float64 ? DType::float32 : leaf->dtype;
      const TensorView gradient =
          own ? *own : builder_.empty(dtype, leaf->shape, is_set(column_major, i) && leaf->shape.size() > 1);
      builder_.root(gradient).is_gradient = true;
      gradients[i] = gradient;
    }
    return gradients;
  }

  std::vector<Output> backward(const Stage& stage, std::span<const Leaf> all, const Tensors& given) {
    const Stage& inner = stage.inner.value().stage();
    const std::size_t count = stage.inner_results;
    if (all.size() <= 2 * count)
      fail("got {} leaves, too few for the arguments, the results and their cotangents.", all.size());
    const std::span<const Leaf> leaves = all.first(all.size() - 2 * count);
    Tensors gradients = gradients_of(inner.wanted, leaves, stage.column_major, given);
    Tensors results, cotangents;
    for (std::size_t i = 0; i < 2 * count; ++i) {
      const std::string& name = planned_.leaf_names[leaves.size() + i] =
          fmt::format("{} {}", i < count ? "result" : "cotangent", i % count);
      const TensorView* tensor = tensor_in(all[leaves.size() + i]);
      if (tensor != nullptr) problem::check_tensor(stage.name, name, *tensor, builder_.device, "the first argument");
      (i < count ? results : cotangents).push_back(tensor != nullptr ? std::optional(*tensor) : std::nullopt);
    }
    check_results(inner, leaves, results, cotangents);
    for (std::size_t i = 0; i < leaves.size(); ++i) {
      std::optional<TensorView>& gradient = gradients[i];
      if (!gradient || !is_set(stage.accumulates, i)) continue;
      builder_.root(*gradient).is_written = true;
      if (i >= given.size() || !given[i]) gradient.reset();  // There is nothing to add it to.
    }

    builder_.options = stage.options;
    if (inner.inner || !inner.kept_for.empty()) {
      by_tape(inner, leaves, cotangents, gradients);
    } else {
      Call call = call_of(inner, leaves, gradients);
      for (const std::optional<TensorView>& result : results) call.results.push_back(result.value());
      call.cotangents = cotangents;
      call.consumes = stage.consumes && stage.wanted.empty();
      call.is_differentiated = !stage.wanted.empty();
      inner.rule->backward(call);
    }
    builder_.options = stage.options;

    std::vector<Output> outputs;
    for (int i = 0; i < std::ssize(leaves); ++i) {
      Output& output = outputs.emplace_back(fmt::format("the gradient of {}", planned_.leaf_names[i]));
      const std::optional<TensorView>& gradient = gradients[i];
      const bool is_given = i < std::ssize(given) && given[i];
      if (gradient && is_given && !builder_.root(*gradient).is_written) builder_.fill_zeros(*gradient);
      if (!gradient || !builder_.root(*gradient).is_written) continue;
      output.tensor = gradient;
      output.kind = {is_set(stage.column_major, i) && gradient->shape.size() > 1, !is_set(stage.accumulates, i)};
      for (int axis = 0; const std::int64_t size : gradient->shape)
        output.sizes.emplace_back(size, Extent::Axis{i, axis++});
    }
    return outputs;
  }

  /// That the results are those that `stage` gives for these leaves, and that the cotangents have their shapes.
  void check_results(const Stage& stage, std::span<const Leaf> leaves, const Tensors& results,
                     const Tensors& cotangents) {
    builder_.options = stage.options;
    const auto earlier = std::ssize(builder_.steps);
    const std::vector<Output> outputs = run(stage, leaves, {});
    builder_.steps.erase(builder_.steps.begin() + earlier, builder_.steps.end());
    if (outputs.size() != results.size())
      fail("'results' is {}, but the forward pass has {}.", results.size(), outputs.size());
    for (std::size_t i = 0; i < outputs.size(); ++i) {
      const std::optional<TensorView>&own = outputs[i].tensor, &result = results[i], &cotangent = cotangents[i];
      if (own && (!result || result->shape != own->shape || size_of(result->dtype) != size_of(own->dtype))) {
        fail("result {} of the forward pass is {} {}, but the backward pass got another.", i, to_string(own->dtype),
             to_string(own->shape));
      }
      if (own && cotangent && cotangent->shape != own->shape)
        fail("cotangent {} is {}, but its result is {}.", i, to_string(cotangent->shape), to_string(own->shape));
    }
  }

  void by_tape(const Stage& stage, std::span<const Leaf> leaves, const Tensors& cotangents, const Tensors& gradients) {
    gradient::Tape tape(builder_);
    std::vector<Leaf> sources(leaves.begin(), leaves.end());
    for (std::size_t i = 0; i < leaves.size(); ++i) {
      if (!gradients[i]) continue;
      const TensorView copy = tape.source(*tensor_in(leaves[i]));
      sources[i] = leaves[i].value().is_per_group() ? per_group(copy) : copy;
    }
    const std::vector<Output> outputs = tape.record([&] { return run(stage, sources, {}); });
    builder_.options.trusts_offsets = false;
    for (std::size_t i = 0; i < outputs.size(); ++i) {
      const std::optional<TensorView>&output = outputs[i].tensor, &cotangent = cotangents[i];
      if (output && cotangent) tape.seed(*output, *cotangent);
    }
    tape.pull_back();
    for (std::size_t i = 0; i < leaves.size(); ++i) {
      const std::optional<TensorView>& target = gradients[i];
      const std::optional<TensorView> found = target ? tape.gradient(*tensor_in(sources[i])) : std::nullopt;
      if (target && found) builder_.contribute(*target, *found);
    }
  }

  Planned& planned_;
  Builder& builder_;
  std::string_view forms_;
};

void add_result(Planned& planned, const Stage& stage, const Output& output, bool is_given) {
  const std::size_t index = planned.results.size();
  std::optional<Result>& result = planned.results.emplace_back();
  Planned::Target& target =
      planned.targets.emplace_back(-1, output.name, is_given, is_set(stage.accumulates, index), output.in_place);
  if (!output.tensor) return;
  const TensorView& tensor = *output.tensor;
  problem::check_tensor(stage.name, output.name, tensor, planned.builder.device, planned.leaf_names.front());
  if (is_given) problem::check_output(stage.name, output.name, tensor, tensor.shape);
  result = {
      tensor.dtype,       tensor.shape, tensor.strides, {}, output.kind.is_column_major, output.kind.is_differentiable,
      output.kind.is_kept};
  for (const Size& size : output.sizes) result->extents.push_back(size.extent);
  const int source = is_given || !stage.wanted.empty() ? -1 : planned.builder.root(tensor).copy_of.value_or(-1);
  const TensorView* leaf =
      source >= 0 && source < std::ssize(planned.leaves) ? tensor_in(planned.leaves[source]) : nullptr;
  if (leaf != nullptr && leaf->shape == tensor.shape) result->leaf = source;
  if (!result->leaf) target.root = work::root_of(tensor.data);
}

}  // namespace

std::shared_ptr<const Planned> plan(const Recipe& recipe, const Bundle& arguments, const Tensors& outputs) {
  const Stage& stage = recipe.stage();
  const auto first = std::ranges::find_if(arguments.leaves, tensor_in);
  const auto planned = std::make_shared<Planned>(
      Builder{stage.name, first == arguments.leaves.end() ? Device() : tensor_in(*first)->device, stage.options});
  if (arguments.leaves.size() + outputs.size() > 1 << 14) fail("there are more than 16384 leaves and outputs.");
  for (const Leaf& leaf : arguments.leaves) planned->leaves.push_back(planned->builder.adopt(leaf));
  planned->leaf_names.resize(arguments.leaves.size());
  Tensors given;
  for (const std::optional<TensorView>& output : outputs)
    given.push_back(output ? std::optional(*tensor_in(planned->builder.adopt(*output))) : std::nullopt);

  const std::vector<Output> made = Stages(*planned, arguments.forms).run(stage, planned->leaves, given);
  const auto count =
      static_cast<std::size_t>(std::ranges::count(made, false, [](const Output& x) { return x.kind.is_kept; }));
  if (!given.empty() && given.size() != count && given.size() != made.size()) {
    fail("'out' has length {}, but the number of outputs is {}. Pass one entry, which may be nothing, for each.",
         given.size(), count);
  }
  if (stage.out_dtypes.size() > 1 && stage.out_dtypes.size() != count)
    fail("'out_dtype' has length {}, but the number of outputs is {}.", stage.out_dtypes.size(), count);
  for (std::size_t i = 0; i < made.size(); ++i) add_result(*planned, stage, made[i], i < given.size() && given[i]);
  planned->prune();
  return planned;
}

}  // namespace gemmsmith::recipes
