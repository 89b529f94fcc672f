#include "cuda/plan/hopper_plan.hpp"

#include <algorithm>
#include <limits>

#include "cuda/plan/choice.hpp"
#include "cuda/plan/menu.hpp"
#include "cuda/plan/operand_copies.hpp"
#include "cuda/plan/operand_formats.hpp"
#include "cuda/plan/split.hpp"

namespace gemmsmith::cuda {
namespace {

using problem::Product;

double microseconds_of(const Fitted& fitted, const Product& product, const Target& target) {
  const auto of = [&](const Product& oriented) {
    return CostModel(fitted, oriented, target).microseconds(sizes_of(oriented));
  };
  return fitted.kernel.config.swapped ? of(problem::transposed(product)) : of(product);
}

double least_microseconds(const Product& product, const Target& target) {
  double least = std::numeric_limits<double>::infinity();
  for (const Fitted& fitted : make_menu(product, false, target)) {
    least = std::min(least, microseconds_of(fitted, product, target));
  }
  return least;
}

/// A copy costs time in proportion to A, and gathering in the loader in proportion to the product.
bool copies_gather(const Product& product, const Config& asked, const Target& target) {
  // Only TMA rounds to tf32.
  if (!loader_can_gather(product) || product.a.dtype == DType::float32) return true;
  if (asked.strategy.copies_gather) return *asked.strategy.copies_gather;
  if (asked.has_tile()) return asked.cluster_columns > 1;
  Product of_copy = product;
  copy_gathered_operand(of_copy, target);
  return copy_microseconds(1, of_copy.workspace_bytes - product.workspace_bytes) + least_microseconds(of_copy, target) <
         least_microseconds(product, target);
}

/// Expanding costs no memory and no pass over B. With promotion it allows only small tiles, which many rows outweigh.
bool stays_narrow(const Product& product, const Config& asked) {
  constexpr std::int64_t many_rows = 1024;
  if (!is_expandable(product)) return false;
  if (asked.has_tile()) return can_expand(asked, product);
  return can_expand({false, 128, 128}, product) && !(promotes(product) && sizes_of(product).rows >= many_rows);
}

Fitted forced_fit(const Config& asked, const Strategy& strategy, const Product& product, const Target& target) {
  Config config = asked;
  config.strategy = strategy;
  const bool splits = config.strategy.splits > 1;
  if (config.swapped && (!can_swap(product) || product.is_sparse()))
    refuse_config(asked, "its rows and columns cannot be exchanged");
  std::string_view misfit = "its cluster has more blocks than 'max_sms' allows";
  auto fitted = target.clusters_of(config.cluster_size()) > 0
                    ? fit(config, computed_by(config, splits, product), &misfit)
                    : std::nullopt;
  if (!fitted) refuse_config(asked, misfit);
  fitted->kernel.splits = splits;
  return *fitted;
}

}  // namespace

std::string_view hopper_misfit(const Product& product, const Target& target) {
  if (!target.has_wgmma()) return "only a Hopper GPU has its instructions";
  if (splits_floats(product)) return "it multiplies float32 only as tf32, under precision='tf32' or 'fast'";
  if (product.a.dtype == DType::float32 && product.is_ragged(problem::Groups::Axis::depth))
    return "it takes no float32 with 'k_offsets'";
  if (!product.is_sparse()) return {};
  if (product.groups || product.gather) return "it takes a sparse 'b' with neither 'offsets' nor 'gather'";
  const bool is_aligned = product.a_positions ? has_aligned_rows(product.a_positions->transposed())
                                              : std::ranges::all_of(product.b_positions, has_aligned_rows);
  return is_aligned ? std::string_view() : "the positions of its sparse operand must start on 16 bytes";
}

Steps plan_hopper(Product& product, const Config& asked, const Target& target,
                  const std::function<bool(const Step&)>& spills) {
  Steps plan;
  plan.add(convert_b(product, stays_narrow(product, asked), target));
  product.a.gathered = product.gather.has_value();
  Strategy strategy;
  if (product.gather) strategy.copies_gather = copies_gather(product, asked, target);
  if (strategy.copies_gather == true) plan.add(copy_gathered_operand(product, target));
  // Only wgmma's A can be sparse.
  const bool sparse_b = !product.b_positions.empty();
  if (sparse_b) product = problem::transposed(product);
  const bool transposed = product.is_sparse() ? sparse_b : orient(product);
  plan.add(copy_unaddressable_operands(product, size_of(product.a.dtype) != 2, target));
  strategy.dynamic = asked.strategy.dynamic;
  if (asked.strategy.splits) strategy.splits = usable_splits(product, *asked.strategy.splits);

  std::vector<Fitted> menu = make_menu(product, transposed || product.is_sparse(), target,
                                       strategy.splits ? std::optional(strategy.splits > 1) : std::nullopt);
  for (Fitted& fitted : menu) {
    Config& config = fitted.kernel.config;
    if (fitted.kernel.splits)
      config.strategy.splits =
          strategy.splits.value_or(CostModel(fitted, product, target).best_split(sizes_of(product)).parts);
    plan.menu.push_back(to_string(config));
    config.strategy = {config.strategy.splits, strategy.dynamic, strategy.copies_gather};
  }
  const auto time_of = [&](const Fitted& entry) { return microseconds_of(entry, product, target); };
  const auto step_of = [&](const Fitted& entry, int splits) {
    return hopper_step(entry, computed_by(entry.kernel.config, entry.kernel.splits, product), target, splits);
  };
  Fitted fitted = asked.has_tile()
                      ? forced_fit(asked, strategy, product, target)
                      : fastest_of(
                            menu, time_of, [](const Fitted& entry) { return entry.kernel.config.accumulators(); },
                            [&](const Fitted& entry) { return spills(step_of(entry, 1)); });
  plan.microseconds = time_of(fitted) + copy_microseconds(plan.steps.size(), product.workspace_bytes);
  const Config& config = fitted.kernel.config;
  if (config.elastic) {
    const Product swapped = problem::transposed(product);
    fitted.used_columns = CostModel(fitted, swapped, target).best_width(sizes_of(swapped)).columns;
  }

  Step multiply = step_of(fitted, usable_splits(product, config.strategy.splits.value_or(1)));
  const std::string exchange = config.swapped ? fmt::format("{} rows to a tile", tile_width(multiply))
                               : sparse_b     ? "as 'b' is sparse"
                                              : "as the outputs are column-major";
  multiply.purpose = describe_product(multiply, transposed != config.swapped ? exchange : "");
  if (config.swapped) product = problem::transposed(product);
  plan.add(complete_product(std::move(multiply), product, target));
  return plan;
}

}  // namespace gemmsmith::cuda
