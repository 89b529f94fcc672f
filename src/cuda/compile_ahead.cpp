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

std::string sources_of(const Product& product, const Options& options, const Target& target) {
  std::string text;
  for (const Step& step : plan_steps(product, options, target).steps) text += generate(step).text;
  return text;
}

/// Whether the process meets this product for the first time, with whatever number of tokens.
bool is_new(const Product& product, const Options& options, const Target& target) {
  const Product typical = with_tokens(product, 256);
  const std::size_t key = std::hash<std::string>()(fmt::format(
      "{} {} {} {} {} {} {}", target.name(), target.limited_to(options.max_sms).sms, typical.rows, typical.width,
      typical.depth, typical.groups ? typical.batch[0] : 0, sources_of(typical, options, target)));
  static Mutex mutex;
  static auto& seen = *new std::unordered_set<std::size_t>;
  const std::lock_guard lock(mutex);
  return seen.insert(key).second;
}

/// Each distinct plan is a task of its own.
void compile_ladder(const Product& product, const Options& options, const Target& target) {
  std::unordered_set<std::string> planned;
  for (const std::int64_t tokens : token_counts(product)) {
    Product other = with_tokens(product, tokens);
    if (!planned.insert(sources_of(other, options, target)).second) continue;
    run_in_background([other = std::move(other), options, target] {
      for (const Step& step : plan_for(other, options, target).steps) Kernel::get(generate(step), target).cubin(false);
    });
  }
}

}  // namespace

void compile_ahead(const Product& product, const Options& options, const Target& target) {
  // With one row, a tensor that has a row for each token looks like one that broadcasts.
  if (background_threads() == 0 || !options.config.empty() || product.rows < 2 || product.depth < 2) return;
  run_in_background([=] {
    if (is_new(product, options, target)) compile_ladder(product, options, target);
  });
}

}  // namespace gemmsmith::cuda
