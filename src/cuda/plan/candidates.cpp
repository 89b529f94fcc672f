// The configs that the tuner tries for a product.

#include <algorithm>
#include <set>

#include "cuda/plan/common/operand_formats.hpp"
#include "cuda/plan/common/split.hpp"
#include "cuda/plan/planner.hpp"
#include "gemmsmith/error.hpp"

namespace gemmsmith::cuda {
namespace {

using problem::Product;

std::vector<std::string> in_each_order(Request config, const Product& product) {
  std::vector<std::string> names = {to_string(config)};
  if (product.groups && config.family->claims_tiles) {
    for (const bool dynamic : {true, false}) {
      Request scheduled = config;
      scheduled.strategy.dynamic = dynamic;
      names.push_back(to_string(scheduled));
    }
  }
  for (const int thickness : {8, 4, 16, 2, 1}) {
    for (const bool of_columns : {false, true}) {
      config.strategy.bands = Bands{thickness, of_columns};
      names.push_back(to_string(config));
    }
  }
  return names;
}

std::vector<std::string> with_splits(const TuningTile& tile, const Product& product) {
  std::vector<std::string> names;
  for (const int splits : may_split(product) ? tile.splits : std::vector<int>())
    names.push_back(tile.name + to_string(Strategy{.splits = usable_splits(product, splits)}));
  return names;
}

bool decodes_b(const Steps& plan) {
  return std::ranges::any_of(plan.steps,
                             [](const Step& step) { return step.family != nullptr && expands(step.product); });
}

}  // namespace

Steps plan_with(const std::string& config, const Product& product, Options options, const Target& target) {
  const Request asked = parse_config(config);
  if (is_quantizing(product) && !can_quantize_in_tile(product, asked, target)) {
    refuse_config(asked, "its tile cannot quantize the result");
  }
  if (asked.family != nullptr && !asked.family->is_open_to(product, target))
    refuse_config(asked, "'gemmsmith verify' has not proven it on this machine");
  const Options planners = options;
  options.config = config;
  Steps plan = plan_steps(product, options, target);
  if (expands(product) && !decodes_b(plan) && decodes_b(plan_steps(product, planners, target)))
    refuse_config(asked, "it needs an expanded copy of 'b'");
  return plan;
}

std::vector<Candidate> list_candidates(const Product& product, const Options& options, const Target& target) {
  std::vector<Candidate> candidates;
  std::set<std::string> listed;
  const auto add = [&](std::vector<std::string> configs) {
    std::erase_if(configs, [&](const std::string& name) { return !listed.insert(name).second; });
    if (configs.empty()) return;
    try {
      const double microseconds = plan_with(configs.front(), product, options, target).microseconds;
      candidates.push_back({microseconds, std::move(configs)});
    } catch (const InvalidArgument&) {
      return;  // It does not fit.
    }
  };
  for (const std::string& name : plan_steps(product, options, target).menu) {
    // A specialist's entry leaves choices open, which its tuning tiles spell out.
    if (const Request config = parse_config(name); !config.family->is_specialist) add(in_each_order(config, product));
  }
  for (const Family* family : families) {
    for (const TuningTile& tile : family->tuning_tiles(product, target.limited_to(options.max_sms))) {
      add(with_splits(tile, product));
      if (tile.must_split) continue;
      add(family->takes_strategy ? in_each_order({family, tile.name}, product) : std::vector{tile.name});
      // Left to itself, a tile that can gather in its loader does.
      if (product.gather && tile.can_gather) add(in_each_order({family, tile.name, {.copies_gather = true}}, product));
    }
  }
  std::ranges::stable_sort(candidates, {}, &Candidate::microseconds);
  return candidates;
}

}  // namespace gemmsmith::cuda
