// `plan_side_by_side`: products that share launches. Each keeps its own kernel code and its own blocks, and the GPU
// starts one's blocks wherever the last one's leave room.

#include <algorithm>
#include <cmath>
#include <utility>

#include "cuda/plan/planner.hpp"
#include "gemmsmith/error.hpp"

namespace gemmsmith::cuda {
namespace {

using problem::Product;

/// The SMs that the largest cluster needs.
constexpr int least_share = 9;

double area_of(const Product& product) {
  const Sizes sizes = sizes_of(product);
  return static_cast<double>(sizes.batch) * static_cast<double>(sizes.rows) * static_cast<double>(sizes.columns);
}

double total_area(std::span<const Product> products) {
  double area = 0;
  for (const Product& product : products) area += area_of(product);
  return area;
}

double clusters_in(const Step& step) { return std::min<double>(step.clusters, step.geometry.order.count); }

const Step& multiplying(const Steps& plan) { return *std::ranges::find_if(plan.steps, &Step::family); }

/// Whether no block takes a second tile.
bool is_one_wave_of(const Step& step) {
  return !step.shape.persistent || std::cmp_less_equal(step.geometry.order.count, step.clusters);
}

/// The largest product, grown to the size of all. Only the planner's choice for it means anything.
Product as_one(std::span<const Product> products, double area) {
  Product whole = *std::ranges::max_element(products, {}, area_of);
  const bool shares_rows = std::ranges::all_of(products, [&](const Product& own) { return own.rows == whole.rows; });
  const double factor = area / area_of(whole);
  std::int64_t& size = !whole.batch.empty() ? whole.batch[-1] : shares_rows ? whole.width : whole.rows;
  size = std::min<std::int64_t>(std::llround(static_cast<double>(size) * factor), INT32_MAX);
  return whole;
}

/// The step of `whole`. A block that takes another tile has its loads in flight, but one of the next product starts
/// cold. So a config of one wave is worth a little more than it is to a single product.
Step plan_whole(const Product& whole, Options options, const Target& target) {
  constexpr double cold_start = 2, negligible_from = 50 * cold_start;
  const Steps usual = plan_steps(whole, options, target);
  Step best = multiplying(usual);
  if (is_one_wave_of(best) || usual.microseconds > negligible_from) return best;
  double least = usual.microseconds + cold_start;
  for (const std::string& name : usual.menu) {
    if (parse_config(name).family != best.family) continue;
    options.config = name;
    const Steps other = plan_steps(whole, options, target);
    if (!is_one_wave_of(multiplying(other)) || other.microseconds >= least) continue;
    best = multiplying(other);
    least = other.microseconds;
  }
  return best;
}

/// Gives each product the config of `whole`. It throws if that does not fit one.
std::vector<Steps> plan_like(const Step& whole, std::span<const Product> products, Options options,
                             const Target& target) {
  const double area = total_area(products);
  const bool is_one_wave = is_one_wave_of(whole);
  Request asked = parse_config(whole.config);
  // The next product's blocks fill a last wave, so that is not split.
  if (whole.geometry.splits.whole_tiles > 0) asked.strategy.splits.reset();
  options.config = to_string(asked);

  std::vector<Steps> plans;
  for (Product product : products) {
    // In one wave each has only its share of the SMs, by which an elastic tile and a tall one take their sizes.
    Target own = target;
    if (is_one_wave) own.sms = std::max(static_cast<int>(target.sms * area_of(product) / area), least_share);
    product.workspace_bytes = plans.empty() ? 0 : static_cast<std::int64_t>(plans.back().workspace_bytes);
    Steps plan = plan_steps(product, options, own);
    if (is_one_wave && !is_one_wave_of(multiplying(plan))) plan = plan_steps(product, options, target);
    std::ranges::find_if(plan.steps, &Step::family)->spaced_bytes = whole.spaced_bytes;
    plans.push_back(std::move(plan));
  }
  return plans;
}

/// Gives all products the config that suits their total size. Each rounds its tiles up, and if that starts a second
/// wave, they are planned as if they were that much larger.
std::vector<Steps> plan_alike(std::span<const Product> products, const Options& options, const Target& target) {
  constexpr int most_tries = 3;
  double area = total_area(products);
  for (int tries = 1;; ++tries) {
    const Step whole = plan_whole(as_one(products, area), options, target);
    std::vector<Steps> plans = plan_like(whole, products, options, target);
    double clusters = 0;
    for (const Steps& plan : plans) clusters += clusters_in(multiplying(plan));
    const int room =
        target.clusters_of(whole.shape.cluster) * (whole.spaced_bytes > 0 ? 1 : whole.kernel.blocks_per_sm);
    if (tries == most_tries || !is_one_wave_of(whole) || clusters <= room || clusters_in(whole) > room) return plans;
    area *= clusters / clusters_in(whole);
  }
}

std::vector<Steps> plan_apart(std::span<const Product> products, const Options& options, const Target& target,
                              const Spills& spills) {
  std::vector<Steps> plans;
  for (Product product : products) {
    product.workspace_bytes = plans.empty() ? 0 : static_cast<std::int64_t>(plans.back().workspace_bytes);
    plans.push_back(plan_steps(product, options, target, spills));
  }
  return plans;
}

bool can_share(const Step& first, const Step& other) {
  const auto is_one_launch = [](const Step& step) { return step.product.batch.size() <= device::batch_axes; };
  // `gemmsmith verify` proves a kernel only by itself.
  if (first.family != nullptr && first.family->form_of != nullptr) return false;
  return is_one_launch(first) && is_one_launch(other) && first.family == other.family &&
         first.kernel.header == other.kernel.header && first.kernel.blocks_per_sm == other.kernel.blocks_per_sm &&
         first.shape.threads == other.shape.threads && first.shape.cluster == other.shape.cluster &&
         first.shape.persistent == other.shape.persistent;
}

/// The plans' first steps, then their second ones, and so on, in as few launches as can be.
Steps interleaved(std::vector<Steps> plans, const Spills& spills) {
  Steps all{.steps = {}, .workspace_bytes = plans.back().workspace_bytes, .menu = plans.front().menu};
  for (std::size_t round = 0;; ++round) {
    std::vector<Step> launches;
    for (int call = 0; call < std::ssize(plans); ++call) {
      if (round >= plans[call].steps.size()) continue;
      Step& step = plans[call].steps[round];
      step.call = call;
      const auto host = std::ranges::find_if(launches, [&](const Step& first) { return can_share(first, step); });
      (host != launches.end() ? host->beside : launches).push_back(std::move(step));
    }
    if (launches.empty()) return all;
    for (Step& launch : launches) {
      const bool parts = !launch.beside.empty() && spills && spills(launch);
      std::vector<Step> alone = parts ? std::exchange(launch.beside, {}) : std::vector<Step>();
      if (!launch.beside.empty()) launch.purpose += fmt::format(", for {} products", 1 + launch.beside.size());
      all.steps.push_back(std::move(launch));
      all.add(std::move(alone));
    }
  }
}

}  // namespace

Steps plan_side_by_side(std::span<const Product> products, const Options& options, const Target& target,
                        const Spills& spills) {
  if (products.size() == 1) return plan_steps(products.front(), options, target, spills);
  const auto is_alike = [&](const Product& own) { return own.depth > 0 && own.depth == products.front().depth; };
  if (options.config.empty() && std::ranges::all_of(products, is_alike)) {
    try {
      Steps plan = interleaved(plan_alike(products, options, target), spills);
      if (multiplying(plan).beside.size() + 1 == products.size()) return plan;
    } catch (const InvalidArgument&) {  // NOLINT(bugprone-empty-catch): each then takes its own config.
    }
  }
  return interleaved(plan_apart(products, options, target, spills), spills);
}

bool can_run_side_by_side(const Product& product, const Options& options) {
  // More blocks than `max_sms` would take more SMs.
  return product.has_positions() && !product.empty() && !product.has_listed_batch() && !product.gather &&
         !product.row_sum && product.workspace_bytes == 0 && !options.max_sms;
}

}  // namespace gemmsmith::cuda
