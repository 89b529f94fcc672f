#include "cuda/plan/planner.hpp"

#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "cuda/plan/common/block_scales.hpp"
#include "cuda/plan/common/folds.hpp"
#include "cuda/plan/common/operand_formats.hpp"

namespace gemmsmith::cuda {
namespace {

using problem::Product;

/// Whether the family would be the default, had it been proven. `gemmsmith verify` times those that need it on many
/// rows, with tiles for most SMs and K in one part.
bool suits(const Family& family, const Product& product, const Request& asked, const Target& target) {
  if (family.is_specialist || !family.misfit(product, target).empty()) return false;
  if (family.form_of == nullptr) return true;
  const Sizes sizes = sizes_of(product);
  return sizes.rows >= rows_limit::verified && !(asked.strategy.splits > 1) &&
         2 * sizes.batch * ceil_div(sizes.rows, 128) * ceil_div(sizes.columns, 128) >= target.sms;
}

/// The family that was asked for, which may not fit, or else the default one.
const Family& family_for(const Product& product, const Request& asked, const Target& target) {
  if (asked.family != nullptr) return *asked.family;
  return **std::ranges::find_if(families, [&](const Family* each) {
    return suits(*each, product, asked, target) && each->is_open_to(product, target);
  });
}

/// For a step's purpose.
std::string note_on_unproven(const Product& product, const Request& asked, const Target& target) {
  for (const Family* each : families) {
    if (asked.family != nullptr || !suits(*each, product, asked, target)) continue;
    if (each->is_open_to(product, target)) break;
    return fmt::format(". Once 'gemmsmith verify' has passed on this GPU and found it faster, '{}' does this",
                       each->name);
  }
  return {};
}

/// The steps up to the one that runs the epilogue. The menu is the default family's, and then its rivals'.
Steps plan_product(Product& product, const Request& asked, const Target& target, const Spills& spills) {
  const std::string note = note_on_unproven(product, asked, target);
  const Family* family = &family_for(product, asked, target);
  const bool keeps_scales = family->form_of != nullptr && scaled_kind_of(product);
  const std::vector<Step> conversions = (keeps_scales ? leave_scales_to_tensor_cores : convert_a)(product, target);
  if (!keeps_scales) family = &family_for(product, asked, target);
  if (const std::string_view misfit = family->misfit(product, target); !misfit.empty()) refuse_config(asked, misfit);

  const auto try_out = [&](const Family& each, Product copy) { return plan_family(each, copy, asked, target); };
  std::vector<std::string> beaten, offered;
  for (const Family* other : families) {
    if (other->contends == nullptr || other == family || keeps_scales || !other->misfit(product, target).empty())
      continue;
    const bool contends = asked == Request() && other->contends(product, target);
    if (!contends) {
      for (const Choice& choice : other->is_specialist ? other->menu({product}, target, {}) : std::vector<Choice>())
        offered.push_back(choice.tile);
      continue;
    }
    const Steps rival = try_out(*other, product), leader = try_out(*family, product);
    if (rival.microseconds < leader.microseconds) {
      beaten.insert(beaten.end(), leader.menu.begin(), leader.menu.end());
      family = other;
    } else {
      offered.insert(offered.end(), rival.menu.begin(), rival.menu.end());
    }
  }
  Steps plan = plan_family(*family, product, asked, target, spills);
  plan.steps.back().purpose += note;
  plan.menu.insert(plan.menu.begin(), beaten.begin(), beaten.end());
  plan.menu.insert(plan.menu.end(), offered.begin(), offered.end());
  plan.steps.insert(plan.steps.begin(), conversions.begin(), conversions.end());
  return plan;
}

}  // namespace

Steps plan_steps(Product product, const Options& options, Target target, const Spills& spills) {
  product.precision = options.precision;
  const Request asked = parse_config(options.config);
  if (product.batch_invariant && asked.strategy.splits > 1)
    fail("'config' splits K, but the call is batch invariant. Leave one of them out.");
  target = target.limited_to(options.max_sms);

  Steps plan;
  if (product.has_positions() && product.depth == 0) {
    product = orient(product).product;
    plan.steps.emplace_back(map_step(product, target)).purpose =
        product.row_sum ? "sum the rows that the indices name" : "apply the epilogue to zeros, as nothing is summed";
  } else if (product.has_positions()) {
    // The kernel to judge is the one that will run, with whatever it folds.
    const auto spills_when_finished = [&](const Step& step) {
      std::vector<Step> steps = {step};
      Product own = step.product;
      finish_reductions(own, target, steps);
      return spills(steps.front());
    };
    plan = plan_product(product, asked, target, spills ? spills_when_finished : Spills());
  }
  finish_reductions(product, target, plan.steps);
  // A dependent launch would wait on the SMs that `max_sms` is to leave free.
  for (Step& step : plan.steps) step.shape.dependent = !target.limited;
  plan.workspace_bytes = product.workspace_bytes;
  return plan;
}

bool holds_whole_rows(const Product& product) {
  if (!product.has_positions() || product.empty()) return false;
  const Step step = map_step(orient(product).product, {});
  const epilogue::Store& store = step.product.epilogue.stores.back();
  const problem::Matrix& result = step.product.outputs.back();
  return store.across_columns && !store.across_rows && store.start == store.port.fold->identity &&
         step.product.width <= step.tile_width && std::ranges::count(result.batch_strides, 0) == 0;
}

bool can_quantize_in_tile(const Product& product, const Request& asked, const Target& target) {
  const Family& family = family_for(product, asked, target);
  return family.can_quantize != nullptr && family.misfit(product, target).empty() && !(asked.strategy.splits > 1) &&
         family.can_quantize(product, asked);
}

bool should_quantize_in_tile(const Product& product, const Options& options, const Target& target) {
  if (!product.has_positions() || product.depth == 0) return false;
  const Request asked = parse_config(options.config);
  const auto contends = [&](const Family* family) {
    return family->is_specialist && family->contends(product, target);
  };
  const bool has_few_rows =
      std::ranges::any_of(families, contends) || (!product.groups && product.rows <= rows_limit::unfused_quantize);
  // A tile that is wide enough for a block would leave most SMs idle, and a gated one has no room to expand B.
  const bool is_decode = asked == Request() && !product.batch_invariant && has_few_rows &&
                         product.depth * sizes_of(product).columns >= 1 << 20;
  const bool is_too_wide = product.epilogue.acc_lanes > 1 && widens_b(product, target);
  return !is_decode && !is_too_wide && can_quantize_in_tile(product, asked, target);
}

}  // namespace gemmsmith::cuda
