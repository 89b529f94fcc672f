#include "cuda/plan/planner.hpp"

#include <algorithm>

#include "core/fail.hpp"
#include "cuda/plan/map_step.hpp"
#include "cuda/plan/menu.hpp"
#include "cuda/plan/operand_copies.hpp"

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

}  // namespace

Steps plan_steps(Product product, const Options& options, Target target,
                 const std::function<bool(const Step&)>& spills) {
  if (product.a.dtype == DType::float32) {
    fail<InvalidType>("'a' is float32, but on a GPU operands are bfloat16 or float16. Convert both, or use the CPU.");
  }
  const std::optional<Config> forced =
      options.config.empty() ? std::nullopt : std::optional(parse_config(options.config));
  if (options.max_sms) target = target.limited_to(*options.max_sms);
  if (product.empty()) return {};

  const bool transposed = problem::can_transpose(product) && problem::outputs_are_column_major(product);
  if (transposed) product = problem::transposed(product);
  if (product.depth == 0) {
    Step step = map_step(product, target);
    step.purpose = "apply the epilogue to zeros, as K is 0";
    return {{step}, 0, {}};
  }

  auto [steps, workspace_bytes] = copy_unaddressable_operands(product, target);
  const std::vector<Fitted> menu = make_menu(product, transposed, target);
  Step& step =
      steps.emplace_back(forced ? forced_step(*forced, product, target) : fastest_step(menu, product, target, spills));
  step.purpose = describe(step, transposed);
  std::vector<std::string> names;
  names.reserve(menu.size());
  for (const Fitted& fitted : menu) names.push_back(to_string(fitted.kernel.config));
  return {std::move(steps), workspace_bytes, std::move(names)};
}

}  // namespace gemmsmith::cuda
