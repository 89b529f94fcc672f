#include "cuda/plan/planner.hpp"

#include <algorithm>
#include <iterator>
#include <limits>
#include <span>

#include "core/fail.hpp"
#include "cuda/plan/map_step.hpp"
#include "cuda/plan/menu.hpp"
#include "cuda/plan/operand_copies.hpp"
#include "cuda/plan/operand_formats.hpp"
#include "cuda/plan/schedule_step.hpp"
#include "problem/reductions.hpp"

namespace gemmsmith::cuda {
namespace {

using problem::Product;

double least_microseconds(const Product& product, const Target& target) {
  double least = std::numeric_limits<double>::infinity();
  for (const Fitted& fitted : make_menu(product, false, target)) {
    least = std::min(least, CostModel(fitted, product, target).microseconds(sizes_of(product)));
  }
  return least;
}

/// A copy costs time in proportion to A, and gathering in the loader in proportion to the product.
bool copies_gather(const Product& product, const Config& asked, const Target& target) {
  if (!loader_can_gather(product)) return true;
  if (asked.strategy.copies_gather) return *asked.strategy.copies_gather;
  if (asked.has_tile()) return asked.cluster_columns > 1;
  Product of_copy = product;
  copy_gathered_operand(of_copy, target);
  return copy_microseconds(of_copy.workspace_bytes - product.workspace_bytes) + least_microseconds(of_copy, target) <
         least_microseconds(product, target);
}

/// Tickets even out tiles that differ, once there are enough of those to make up for the step that resets them.
std::optional<bool> is_dynamic(const Product& product, const Config& asked, const Target& target) {
  constexpr std::int64_t large_tile = std::int64_t{128} * 256;
  // The launches of a host's loop would share one count.
  if (product.batch.size() > device::batch_axes) return std::nullopt;
  if (!product.groups || asked.strategy.dynamic) return asked.strategy.dynamic;
  const Sizes sizes = sizes_of(product);
  const double tiles = 1.0 * static_cast<double>(sizes.batch * std::max<std::int64_t>(sizes.rows, 128)) *
                       static_cast<double>(sizes.columns) / large_tile;
  return product.is_ragged(problem::Groups::Axis::depth) || tiles > 4 * target.sms;
}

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
  const auto ports = std::span(step.tensors).last(step.product.inputs.size() + step.product.outputs.size());
  const auto direct = std::ranges::count(ports, Access::direct, &KernelTensor::access);
  return fmt::format("{}multiply{} and apply the epilogue{}", gathers(step.product) ? "gather 'a', " : "",
                     transposed ? " with rows and columns exchanged, as the outputs are column-major," : "",
                     direct == 0 ? "" : fmt::format(", reaching {} of its tensors element by element", direct));
}

/// Exchanges rows and columns if that writes the outputs in order, and says whether it did.
bool orient(Product& product) {
  const bool transposes = problem::can_transpose(product) && problem::outputs_are_column_major(product);
  if (transposes) product = problem::transposed(product);
  return transposes;
}

/// The steps up to the one that multiplies.
Steps plan_product(Product& product, Config asked, const Target& target,
                   const std::function<bool(const Step&)>& spills) {
  Steps plan;
  const auto add = [&](std::vector<Step> steps) { std::ranges::move(steps, std::back_inserter(plan.steps)); };
  add(convert_operands(product, target));
  product.a.gathered = product.gather.has_value();
  Strategy strategy;
  if (product.gather) strategy.copies_gather = copies_gather(product, asked, target);
  if (strategy.copies_gather == true) add(copy_gathered_operand(product, target));
  const bool transposed = orient(product);
  add(copy_unaddressable_operands(product, target));
  strategy.dynamic = is_dynamic(product, asked, target);

  std::vector<Fitted> menu = make_menu(product, transposed, target);
  for (Fitted& fitted : menu) {
    plan.menu.push_back(to_string(fitted.kernel.config));
    fitted.kernel.config.strategy = strategy;
  }
  asked.strategy = strategy;
  Step step = asked.has_tile() ? forced_step(asked, product, target) : fastest_step(menu, product, target, spills);
  step.purpose = describe(step, transposed);
  if (std::optional<Step> schedule = schedule_step(step, product, target)) plan.steps.push_back(std::move(*schedule));
  plan.steps.push_back(std::move(step));
  return plan;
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
  if (product.a.dtype == DType::float32 || product.b.front().dtype == DType::float32) {
    fail<InvalidType>("'{}' is float32, but on a GPU operands have 16 or 8 bits. Convert it, or use the CPU.",
                      product.a.dtype == DType::float32 ? "a" : "b");
  }
  product.precision = options.precision;
  const Config asked = options.config.empty() ? Config() : parse_config(options.config);
  if (options.max_sms) target = target.limited_to(*options.max_sms);

  Steps plan;
  if (product.has_positions() && product.depth == 0) {
    orient(product);
    plan.steps.emplace_back(map_step(product, target)).purpose =
        product.row_sum ? "sum the rows that the indices name" : "apply the epilogue to zeros, as nothing is summed";
  } else if (product.has_positions()) {
    plan = plan_product(product, asked, target, spills);
  }
  finish_reductions(product, target, plan.steps);
  // A dependent launch would wait on the SMs that `max_sms` is to leave free.
  for (Step& step : plan.steps) step.shape.dependent = !target.limited;
  plan.workspace_bytes = product.workspace_bytes;
  return plan;
}

}  // namespace gemmsmith::cuda
