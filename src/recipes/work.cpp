#include "gemmsmith/work.hpp"

#include <algorithm>
#include <bit>
#include <mutex>

#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "core/in_call.hpp"
#include "ops/layout_cache.hpp"
#include "problem/reuse.hpp"
#include "problem/shapes.hpp"
#include "recipes/rule.hpp"
#include "recipes/stages.hpp"
#include "work/side_by_side.hpp"

namespace gemmsmith {
namespace {

/// Adds all of a tensor but its address to the key of a work.
void add_layout(std::vector<std::int64_t>& key, const TensorView& tensor, bool is_per_group) {
  const auto misalignment = static_cast<std::int64_t>(std::bit_cast<std::uintptr_t>(tensor.data) % 16);
  key.push_back(std::int64_t{tensor.device.index} << 32 | static_cast<int>(tensor.device.kind) << 28 |
                static_cast<int>(tensor.dtype) << 20 | tensor.shape.size() << 16 | tensor.strides.size() << 12 |
                misalignment << 8 | (is_per_group ? 5 : 4));
  key.insert(key.end(), tensor.shape.begin(), tensor.shape.end());
  key.insert(key.end(), tensor.strides.begin(), tensor.strides.end());
}

std::shared_ptr<const work::Planned> cached(const Recipe& recipe, const Bundle& arguments, const Tensors& outputs) {
  static auto& cache = *new LayoutCache<std::shared_ptr<const work::Planned>>;
  thread_local LayoutKey key;
  key.assign({recipe.stage().serial, std::ssize(arguments.leaves)});
  key.add(arguments.forms);
  for (const Leaf& leaf : arguments.leaves) {
    if (leaf && leaf->tensor() != nullptr) {
      add_layout(key, *leaf->tensor(), leaf->is_per_group());
    } else {
      key.push_back(!leaf ? 0 : leaf->real() != nullptr ? 1 : problem::is_int32(*leaf) ? 2 : 3);
    }
  }
  for (const std::optional<TensorView>& output : outputs) output ? add_layout(key, *output, false) : key.push_back(0);
  return cache.get(key,
                   [&] { return in_call(recipe.name(), [&] { return recipes::plan(recipe, arguments, outputs); }); });
}

class NewTensors final : public Allocator {
 public:
  NewTensors(Tensors& results, Device device) : results_(results), device_(device) {}

  void* result(int index, const Result& layout) override {
    TensorView& tensor = results_[index].emplace(Tensor(layout.shape, layout.dtype, device_));
    tensor.strides = layout.strides;
    return tensor.data;
  }

 private:
  Tensors& results_;
  Device device_;
};

}  // namespace

Work::Work(Recipe recipe, Bundle arguments, Tensors outputs)
    : recipe_(std::move(recipe)),
      arguments_(std::move(arguments)),
      outputs_(std::move(outputs)),
      planned_(cached(recipe_, arguments_, outputs_)) {}

const std::vector<std::optional<Result>>& Work::results() const { return planned_->results; }
Device Work::device() const { return planned_->builder.device; }
const std::vector<int>& Work::consumed() const { return planned_->consumed; }
std::size_t Work::workspace_bytes() const { return planned_->schedule().workspace_bytes; }

void Work::run(Allocator& allocator, Stream stream) const {
  planned_->run(arguments_.leaves, outputs_, allocator, nullptr, stream);
}

Tensors Work::run(Stream stream) const {
  Tensors tensors = outputs_;
  tensors.resize(results().size());
  NewTensors allocator(tensors, device());
  run(allocator, stream);
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const std::optional<Result>& result = results()[i];
    if (result && result->leaf) tensors[i] = *arguments_.leaves[*result->leaf].value().tensor();
  }
  return tensors;
}

void Work::run(std::span<std::byte> workspace, Stream stream) const {
  for (const work::Planned::Target& target : planned_->targets) {
    if (target.root >= 0 && !target.is_given)
      fail("{}: {} is not among the outputs, but with a 'workspace' nothing is allocated. Pass it.", recipe_.name(),
           target.name);
  }
  Tensors none;
  NewTensors allocator(none, {});
  planned_->run(arguments_.leaves, outputs_, allocator, &workspace, stream);
}

Recipe Work::backward_recipe(const std::vector<bool>& accumulates, bool consumes) const {
  const std::pair key(accumulates, consumes);
  {
    const std::lock_guard lock(planned_->mutex);
    if (const auto found = planned_->backward_recipes.find(key); found != planned_->backward_recipes.end())
      return found->second;
  }
  if (recipe_.wanted().empty()) fail("{}: the recipe wants no gradient. Use Recipe::training.", recipe_.name());
  std::vector<bool> column_major;
  column_major.reserve(arguments_.leaves.size());
  for (const Leaf& leaf : arguments_.leaves)
    column_major.push_back(leaf && leaf->tensor() != nullptr && is_column_major(*leaf->tensor()));
  const Recipe made(fmt::format("backward version=1 results={} column_major={} accumulates={} consumes={:d} of={}",
                                results().size(), recipes::to_text(column_major), recipes::to_text(accumulates),
                                consumes, recipe_.text()));
  const std::lock_guard lock(planned_->mutex);
  return planned_->backward_recipes.emplace(key, made).first->second;
}

Work Work::backward(const Tensors& forward_results, const Tensors& cotangents, Tensors gradients) const {
  if (forward_results.size() != results().size() || cotangents.size() > results().size()) {
    fail("{}: got {} result(s) and {} cotangent(s), but the forward pass has {} results.", recipe_.name(),
         forward_results.size(), cotangents.size(), results().size());
  }
  Bundle all = arguments_;
  all.leaves.insert(all.leaves.end(), forward_results.begin(), forward_results.end());
  all.leaves.insert(all.leaves.end(), cotangents.begin(), cotangents.end());
  all.leaves.resize(arguments_.leaves.size() + 2 * results().size());
  return {backward_recipe(), std::move(all), std::move(gradients)};
}

const std::vector<int>& Work::saved() const {
  return planned_->saved.get([&] {
    Tensors described, cotangents;
    for (const std::optional<Result>& result : results()) {
      described.emplace_back();
      if (result) described.back() = {nullptr, result->dtype, result->shape, result->strides, device()};
      cotangents.push_back(result && result->is_differentiable ? described.back() : std::nullopt);
    }
    std::vector<int> used = backward(described, cotangents).planned_->used;
    std::erase_if(used, [&](int leaf) { return leaf >= std::ssize(arguments_.leaves) + std::ssize(described); });
    return used;
  });
}

double Work::flops() const {
  double total = 0;
  for (const work::Step& step : planned_->builder.steps) {
    const auto* product = std::get_if<work::ProductCall>(&step.call);
    if (product == nullptr || product->is_rare || product->epilogue.graph().has_passes) continue;
    const problem::Shapes shapes = problem::infer_shapes(product->epilogue.graph(), product->arguments);
    const auto size = [](std::int64_t count) { return static_cast<double>(count); };
    const double rows = product->picks ? size(product->picks->shape[0])
                                       : size(shapes.ragged ? 1 : element_count(shapes.batch)) * size(shapes.m);
    total += 2 * rows * size(shapes.widths.n) * size(shapes.k);
  }
  return total;
}

std::vector<std::string> Work::problems() const {
  std::vector<std::string> lines;
  for (const work::Company& company : work::companies_of(planned_->builder.steps)) {
    if (!company.line().empty()) lines.push_back(company.line());
  }
  return lines;
}

Explanation Work::explain(std::string_view arch) const {
  Explanation whole;
  const auto add = [&](Explanation own) {
    own.steps.insert(own.steps.begin(), whole.steps.begin(), whole.steps.end());
    own.workspace_bytes = std::max(own.workspace_bytes, whole.workspace_bytes);
    if (own.menu.empty()) own.menu = whole.menu;
    whole = std::move(own);
  };
  for (const work::Company& company : work::companies_of(planned_->builder.steps)) {
    const auto shared = [&] { return ops::explain_side_by_side(company.jobs(), ops::hardware_named(arch, device())); };
    if (std::optional<Explanation> own = company.steps.size() > 1 ? in_call(recipe_.name(), shared) : std::nullopt) {
      add(std::move(*own));
      continue;
    }
    for (const work::Step& step : company.steps) {
      if (const auto* product = std::get_if<work::ProductCall>(&step.call))
        add(gemmsmith::explain(
            problem::of_step(product->epilogue, product->arguments, product->options, product->picks), arch));
    }
  }
  return whole;
}

}  // namespace gemmsmith
