#include "cuda/plan/planner.hpp"

#include <algorithm>

#include "core/fail.hpp"
#include "cuda/plan/map_step.hpp"
#include "cuda/plan/menu.hpp"
#include "cuda/plan/operand_copies.hpp"
#include "problem/reductions.hpp"

namespace gemmsmith::cuda {
namespace {

using problem::Product;

Step forced_step(const Config& config, const Product& product, const Target& target) {
  std::string_view misfit = "its cluster has more blocks than 'max_sms' allows";
  const auto fitted = target.clusters_of(config.cluster_size()) > 0 ? fit(config, product, &misfit) : std::nullopt;
  if (!fitted) {
    fail("'config' is '{}', which does not fit this problem: {}. Take one that explain lists.", to_string(config),
         misfit);
  }
  return hopper_step(*fitted, product, target);
}

Step fastest_step(const std::vector<Fitted>& menu, const Product& product, const Target& target,
                  const std::function<bool(const Step&)>& spills) {
  std::vector<std::pair<double, const Fitted*>> ranking;
  ranking.reserve(menu.size());
  for (const Fitted& fitted : menu)
    ranking.emplace_back(CostModel(fitted, product, target).microseconds(sizes_of(product)), &fitted);
  std::ranges::sort(ranking);

  Step step;
  int too_many = INT32_MAX;
  for (const auto& [time, fitted] : ranking) {
    if (fitted->kernel.config.accumulators() >= too_many) continue;
    step = hopper_step(*fitted, product, target);
    if (!spills(step)) break;
    too_many = fitted->kernel.config.accumulators();
  }
  return step;
}

std::string describe(const Step& step, bool transposed) {
  const auto direct = std::ranges::count(step.tensors, Access::direct, &KernelTensor::access);
  return fmt::format("multiply{} and apply the epilogue{}",
                     transposed ? " with rows and columns exchanged, as the outputs are column-major," : "",
                     direct == 0 ? "" : fmt::format(", reaching {} of its tensors element by element", direct));
}

int tile_width(const Step& step) {
  if (const auto* map = std::get_if<MapKernel>(&step.kernel)) return map->tile_width;
  return std::get<HopperKernel>(step.kernel).config.tile_columns / step.product.epilogue.acc_lanes;
}

/// Has the last of `steps`, if `product` needed any, write partial results, and adds the steps that fold them.
void finish_reductions(Product& product, const Target& target, std::vector<Step>& steps) {
  const int width = steps.empty() ? 1 : tile_width(steps.back());
  const std::vector<Product> finishing = problem::defer_reductions(product, {device::piece_rows, width});
  if (!steps.empty()) {
    auto tensor = steps.back().tensors.end() - std::ssize(product.outputs);
    for (const problem::Matrix& output : product.outputs) tensor++->matrix = output;
  }
  for (const Product& fold : finishing) {
    steps.emplace_back(map_step(fold, target)).purpose = "fold the partial results of a reduction";
  }
}

}  // namespace

Steps plan_steps(Product product, const Options& options, Target target,
                 const std::function<bool(const Step&)>& spills) {
  if (product.a.dtype == DType::float32) {
    fail<InvalidType>("'a' is float32, but on a GPU operands are bfloat16 or float16. Convert both, or use the CPU.");
  }
  const std::optional<Config> forced =
      options.config.empty() ? std::nullopt : std::optional(parse_config(options.config));
  if (options.max_sms) target = target.limited_to(*options.max_sms);
  const bool transposed = problem::can_transpose(product) && problem::outputs_are_column_major(product);
  if (transposed) product = problem::transposed(product);

  Steps plan;
  if (product.has_positions() && product.depth == 0) {
    plan.steps.emplace_back(map_step(product, target)).purpose = "apply the epilogue to zeros, as K is 0";
  } else if (product.has_positions()) {
    plan.steps = copy_unaddressable_operands(product, target);
    const std::vector<Fitted> menu = make_menu(product, transposed, target);
    for (const Fitted& fitted : menu) plan.menu.push_back(to_string(fitted.kernel.config));
    Step& step = plan.steps.emplace_back(forced ? forced_step(*forced, product, target)
                                                : fastest_step(menu, product, target, spills));
    step.purpose = describe(step, transposed);
  }
  finish_reductions(product, target, plan.steps);
  // A dependent launch would wait on the SMs that `max_sms` is to leave free.
  for (Step& step : plan.steps) step.shape.dependent = !target.limited;
  plan.workspace_bytes = product.workspace_bytes;
  return plan;
}

}  // namespace gemmsmith::cuda
