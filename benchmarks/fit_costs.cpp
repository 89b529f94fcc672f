// Fits `Costs` to every other product in a file that sweep.py wrote, and reports the cost model's regret on the rest.
// It needs no GPU.

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <fstream>
#include <map>
#include <numeric>
#include <sstream>

#include "cuda/plan/hopper/cost.hpp"
#include "cuda/plan/planner.hpp"
#include "problem/problem_list.hpp"
#include "problem/validated.hpp"

namespace gemmsmith::cuda::hopper {
namespace {

#define GEMMSMITH_COST(name) std::pair(#name, &Costs::name)
constexpr std::array constants = {GEMMSMITH_COST(tensor_per_element),    GEMMSMITH_COST(shared_per_element),
                                  GEMMSMITH_COST(shared_columns_of_a),   GEMMSMITH_COST(throttle_at_full_load),
                                  GEMMSMITH_COST(step_latency),          GEMMSMITH_COST(sm_per_line),
                                  GEMMSMITH_COST(l2_per_line),           GEMMSMITH_COST(partial_tile_factor),
                                  GEMMSMITH_COST(per_instruction),       GEMMSMITH_COST(store_per_byte),
                                  GEMMSMITH_COST(unhidden_instructions), GEMMSMITH_COST(unhidden_store_per_byte),
                                  GEMMSMITH_COST(short_line_per_byte),   GEMMSMITH_COST(reread_share),
                                  GEMMSMITH_COST(cluster_launch),        GEMMSMITH_COST(fill_per_line),
                                  GEMMSMITH_COST(swap_of_few_rows),      GEMMSMITH_COST(swap_in_waves),
                                  GEMMSMITH_COST(idle_in_only_wave),     GEMMSMITH_COST(idle_in_last_wave),
                                  GEMMSMITH_COST(unhidden_compute),      GEMMSMITH_COST(multicast_per_line)};
#undef GEMMSMITH_COST

/// Predictions that are this close count as a tie, which makes the loss smooth.
constexpr double tie = 0.015;
/// The weights, beside regret, of the predictions' errors and of leaving the present constants.
constexpr double error_weight = 2;
constexpr double change_weight = 1e-3;

struct Timed {
  Kernel kernel;
  /// What the kernel computes.
  problem::Product oriented;
  double microseconds;
  bool is_on_menu;
};

/// One product's kernels, each in the tile order and the number of parts that the planner would give it.
using Sample = std::vector<Timed>;

Sample read_sample(const std::string& line, const std::string& times, const Target& target) {
  const problem::Product product = problem::Fields(line).problem().validated().task.product;
  const std::vector<std::string> menu = plan_steps(product, {}, target).menu;
  Sample sample;
  std::istringstream words(times);
  std::string name;
  for (double microseconds = 0; words >> name >> microseconds;) {
    const Request asked = parse_config(name);
    const bool splits = asked.strategy.splits > 1;
    const bool is_on_menu = std::ranges::count(menu, name) > 0;
    const std::optional<Config> config = read_config(asked.tile);
    if (!config || asked.strategy.bands || (splits && !is_on_menu)) continue;
    const problem::Product oriented = config->swapped ? problem::transposed(product) : product;
    if (const auto kernel = fit(*config, oriented, splits))
      sample.push_back({*kernel, oriented, microseconds, is_on_menu});
  }
  return sample;
}

double predicted(const Timed& timed, const Costs& costs, const Target& target) {
  return CostModel(timed.kernel, timed.oriented, target, costs).cost(sizes_of(timed.oriented)).microseconds;
}

/// The expected logarithm of the regret, and the squared errors of the logarithms of the faster kernels' times.
double loss_of(const Sample& sample, const Costs& costs, const Target& target) {
  const double best = std::ranges::min_element(sample, {}, &Timed::microseconds)->microseconds;
  std::vector<double> times(sample.size());
  std::ranges::transform(sample, times.begin(), [&](const Timed& each) { return predicted(each, costs, target); });
  const double least = std::ranges::min(times);
  double regret = 0;
  double chances = 0;
  double errors = 0;
  double weights = 0;
  for (std::size_t i = 0; i < sample.size(); ++i) {
    const double slowdown = sample[i].microseconds / best;
    const double chance = std::pow(least / times[i], 1 / tie);
    const double weight = std::pow(slowdown, -4);
    regret += chance * std::log(slowdown);
    chances += chance;
    errors += weight * std::pow(std::log(times[i] / sample[i].microseconds), 2);
    weights += weight;
  }
  return regret / chances + error_weight * errors / weights;
}

/// By a search along one constant at a time, in shrinking steps.
Costs fitted_to(const std::vector<Sample>& samples, const Target& target) {
  const auto loss = [&](const Costs& costs) {
    double sum = 0;
    for (const Sample& sample : samples) sum += loss_of(sample, costs, target) / static_cast<double>(samples.size());
    for (const auto& [name, member] : constants)
      sum += change_weight * std::pow(std::log(costs.*member / h100_costs.*member), 2);
    return sum;
  };
  Costs best = h100_costs;
  double least = loss(best);
  for (const double step : {1.5, 1.2, 1.08, 1.03, 1.01}) {
    for (double before = INFINITY; least < before - 1e-6;) {
      before = least;
      for (const auto& [name, member] : constants) {
        for (const double factor : {step, 1 / step}) {
          Costs costs = best;
          costs.*member *= factor;
          if (const double found = loss(costs); found < least) std::tie(best, least) = std::pair(costs, found);
        }
      }
    }
  }
  return best;
}

/// The time of the kernel that the model picks over that of the fastest: the geometric mean, and the worst.
std::string regret_of(const std::vector<Sample>& samples, const Costs& costs, const Target& target, bool of_menu) {
  double sum = 0;
  double worst = 1;
  for (Sample sample : samples) {
    std::erase_if(sample, [&](const Timed& each) { return of_menu && !each.is_on_menu; });
    const auto pick = std::ranges::min_element(sample, {}, [&](const Timed& x) { return predicted(x, costs, target); });
    const double regret = pick->microseconds / std::ranges::min_element(sample, {}, &Timed::microseconds)->microseconds;
    sum += std::log(regret);
    worst = std::max(worst, regret);
  }
  return fmt::format("{:.3f} (worst {:.2f})", std::exp(sum / static_cast<double>(samples.size())), worst);
}

void run(const char* path) {
  const Target target = typical_target("sm_90");
  std::array<std::vector<Sample>, 2> halves;
  std::ifstream file(path);
  std::size_t count = 0;
  for (std::string line, times; std::getline(file, line) && std::getline(file, times);) {
    Sample sample = read_sample(line, times, target);
    if (std::ranges::any_of(sample, &Timed::is_on_menu)) halves[count++ % 2].push_back(std::move(sample));
  }
  if (count < 2) throw std::runtime_error(fmt::format("{} has the times of fewer than two products", path));
  const Costs costs = fitted_to(halves[0], target);
  for (const auto& [name, member] : constants) fmt::print("{} = {:.3g}\n", name, costs.*member);
  for (const auto& [title, these] : {std::pair("present", h100_costs), {"new", costs}}) {
    for (const auto& [half, samples] : {std::pair("fitted", &halves[0]), {"other", &halves[1]}}) {
      fmt::print("{} constants, {} {} products: regret {} within the menu, {} among all kernels\n", title,
                 samples->size(), half, regret_of(*samples, these, target, true),
                 regret_of(*samples, these, target, false));
    }
  }
}

}  // namespace
}  // namespace gemmsmith::cuda::hopper

int main(int count, char** arguments) try {
  if (count != 2) throw std::runtime_error("it takes one file of times");
  gemmsmith::cuda::hopper::run(arguments[1]);
} catch (const std::exception& error) {
  std::fprintf(stderr, "fit_costs: %s\n", error.what());
  return 1;
}
