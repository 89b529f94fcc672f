#include "cuda/compile_ahead.hpp"

#include <unordered_set>

#include "core/mutex.hpp"
#include "cuda/backend.hpp"
#include "cuda/plan/common/tokens.hpp"
#include "cuda/plan/planner.hpp"
#include "cuda/runtime/background.hpp"
#include "cuda/runtime/kernel.hpp"

namespace gemmsmith::cuda {
namespace {

using problem::Product;
using Products = std::vector<Product>;

Products each_with_tokens(Products products, std::int64_t tokens) {
  for (Product& product : products) product = with_tokens(std::move(product), tokens);
  return products;
}

std::string sources_of(const Products& products, const Options& options, const Target& target) {
  std::string text;
  for (const Step& step : plan_side_by_side(products, options, target).steps) text += generate(step).text;
  return text;
}

/// Whether the process meets this product for the first time, with whatever number of tokens.
bool is_new(const Products& products, const Options& options, const Target& target) {
  const Products all = each_with_tokens(products, 256);
  const Product& typical = all.front();
  const std::size_t key = std::hash<std::string>()(fmt::format(
      "{} {} {} {} {} {} {}", target.name(), target.limited_to(options.max_sms).sms, typical.rows, typical.width,
      typical.depth, typical.groups ? typical.batch[0] : 0, sources_of(all, options, target)));
  static Mutex mutex;
  static auto& seen = *new std::unordered_set<std::size_t>;
  const std::lock_guard lock(mutex);
  return seen.insert(key).second;
}

/// Each distinct plan is a task of its own.
void compile_ladder(const Products& products, const Options& options, const Target& target) {
  std::unordered_set<std::string> planned;
  for (const std::int64_t tokens : token_counts(products.front())) {
    Products other = each_with_tokens(products, tokens);
    // At this size the call may quantize in a step of its own.
    if (is_quantizing(other.front()) && !can_quantize_in_tile(other.front(), {}, target)) continue;
    if (!planned.insert(sources_of(other, options, target)).second) continue;
    compile_in_background(std::move(other), options, target);
  }
}

}  // namespace

void compile_in_background(Products products, const Options& options, const Target& target) {
  run_in_background([all = std::move(products), options, target] {
    for (const Step& step : plan_for(all, options, target).steps) Kernel::get(generate(step), target).cubin(false);
  });
}

void compile_ahead(std::span<const Product> products, const Options& options, const Target& target) {
  const Product& product = products.front();
  // With one row, a tensor that has a row for each token looks like one that broadcasts.
  if (background_threads() == 0 || !options.config.empty() || product.rows < 2 || product.depth < 2 || product.picks)
    return;
  run_in_background([all = Products(products.begin(), products.end()), options, target] {
    if (is_new(all, options, target)) compile_ladder(all, options, target);
  });
}

}  // namespace gemmsmith::cuda
