#include "cuda/plan/hopper/ladder.hpp"

#include <algorithm>
#include <cmath>
#include <map>

#include "core/mutex.hpp"

namespace gemmsmith::cuda::hopper {
namespace {

using Times = Ladder::Times;
using Places = std::vector<std::size_t>;

double gain(const Times& best, const Times& times) {
  double sum = 0;
  for (std::size_t rung = 0; rung < times.size(); ++rung) sum += std::max(best[rung] - times[rung], 0.0);
  return sum;
}

/// The least times of those `chosen`, with one of them left out.
Times best_of(const std::vector<Times>& pool, const Places& chosen, std::size_t left_out = SIZE_MAX) {
  Times best = pool[chosen.front()];
  for (const std::size_t i : chosen) {
    if (i != left_out) std::ranges::transform(best, pool[i], best.begin(), std::ranges::min);
  }
  return best;
}

/// It keeps adding whichever helps most. As later ones may make an earlier one needless, it then drops those that are
/// missed least, and any that no rung would miss.
Places choose(const std::vector<Times>& pool, int most) {
  Places chosen = {pool.size() - 1};
  while (std::ssize(chosen) < most + most / 2) {
    const Times best = best_of(pool, chosen);
    const auto next = std::ranges::max_element(pool, {}, [&](const Times& times) { return gain(best, times); });
    if (gain(best, *next) == 0) break;
    chosen.push_back(next - pool.begin());
  }
  while (chosen.size() > 1) {
    const auto loss = [&](std::size_t i) { return gain(best_of(pool, chosen, i), pool[i]); };
    const auto least = std::ranges::min_element(chosen.begin() + 1, chosen.end(), {}, loss);
    if (std::ssize(chosen) <= most && loss(*least) > 0) break;
    chosen.erase(least);
  }
  return chosen;
}

}  // namespace

Ladder::Ladder(const Kernel& kernel, const Oriented& computes, const Target& target)
    : sizes_(sizes_of(computes.product)),
      has_groups_(computes.product.groups),
      model_(kernel, computes.product, target) {
  constexpr std::int64_t typical_batch = 96;
  const problem::Product& product = computes.product;
  // A sparse operand is the weight, and so M counts the other one's columns.
  const bool is_m_columns = computes.orientation != Orientation::plain || product.is_sparse();
  (tokens_are_depth(product) ? sizes_.depth : is_m_columns ? sizes_.columns : sizes_.rows) = 0;
  sizes_.batch = product.has_listed_batch() || product.batch.empty() ? product.matrices() : typical_batch;
}

Times Ladder::times() const {
  Sizes sizes = sizes_;
  std::int64_t& tokens = sizes.depth == 0 ? sizes.depth : sizes.columns == 0 ? sizes.columns : sizes.rows;
  Times times{};
  for (std::size_t rung = 0; rung < times.size(); ++rung) {
    // The lowest two rungs stand for one token, which reaches only 4 or 8 experts.
    sizes.batch = has_groups_ && rung < 2 ? std::min<std::int64_t>(sizes_.batch, 4 << rung) : sizes_.batch;
    tokens = token_ladder[rung];
    times[rung] = std::log(model_.cost(sizes).microseconds);
  }
  return times;
}

Places choose_best(std::vector<Ladder> pool, int most) {
  constexpr std::size_t most_remembered = 256;
  static Mutex mutex;
  static auto& remembered = *new std::map<std::pair<int, std::vector<Ladder>>, Places>;
  std::pair key(most, std::move(pool));
  {
    const std::lock_guard lock(mutex);
    if (const auto found = remembered.find(key); found != remembered.end()) return found->second;
  }
  std::vector<Times> times(key.second.size());
  std::ranges::transform(key.second, times.begin(), &Ladder::times);
  Places chosen = choose(times, most);
  const std::lock_guard lock(mutex);
  if (remembered.size() >= most_remembered) remembered.clear();
  remembered.emplace(std::move(key), chosen);
  return chosen;
}

}  // namespace gemmsmith::cuda::hopper
