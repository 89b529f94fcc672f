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
constexpr std::array constants = {GEMMSMITH_COST(tensor_per_element),
                                  GEMMSMITH_COST(shared_per_element),
                                  GEMMSMITH_COST(shared_columns_of_a),
                                  GEMMSMITH_COST(throttle_at_full_load),
                                  GEMMSMITH_COST(throttle_for_a),
                                  GEMMSMITH_COST(throttle_per_line),
                                  GEMMSMITH_COST(step_latency),
                                  GEMMSMITH_COST(sm_per_step),
                                  GEMMSMITH_COST(sm_per_line),
                                  GEMMSMITH_COST(multicast_per_line),
                                  GEMMSMITH_COST(l2_per_line),
                                  GEMMSMITH_COST(partial_tile_factor),
                                  GEMMSMITH_COST(per_sum),
                                  GEMMSMITH_COST(per_instruction),
                                  GEMMSMITH_COST(store_per_byte),
                                  GEMMSMITH_COST(short_line_per_byte),
                                  GEMMSMITH_COST(unhidden_instructions),
                                  GEMMSMITH_COST(unhidden_store_per_byte),
                                  GEMMSMITH_COST(reread_share),
                                  GEMMSMITH_COST(narrow_reads),
                                  GEMMSMITH_COST(second_tile),
                                  GEMMSMITH_COST(tile_latency),
                                  GEMMSMITH_COST(cluster_launch),
                                  GEMMSMITH_COST(fill_per_line),
                                  GEMMSMITH_COST(swap_of_few_rows),
                                  GEMMSMITH_COST(elastic_start),
                                  GEMMSMITH_COST(swap_in_waves),
                                  GEMMSMITH_COST(idle_in_only_wave),
                                  GEMMSMITH_COST(idle_in_last_wave),
                                  GEMMSMITH_COST(unhidden_compute),
                                  GEMMSMITH_COST(join_round),
                                  GEMMSMITH_COST(join_store),
                                  GEMMSMITH_COST(join_read),
                                  GEMMSMITH_COST(cluster_join),
                                  GEMMSMITH_COST(cluster_part),
                                  GEMMSMITH_COST(cluster_send),
                                  GEMMSMITH_COST(cluster_read)};
#undef GEMMSMITH_COST

/// Predictions that are this close count as a tie, which makes the loss smooth.
constexpr double tie = 0.015;
/// The weights, beside regret, of the predictions' errors and of leaving the present constants.
constexpr double error_weight = 2;
constexpr double change_weight = 1e-3;
/// A long product counts for more, by this power of its time.
constexpr double time_weight = 0.35, typical_microseconds = 20;

struct Timed {
  Kernel kernel;
  Sizes sizes;
  int splits;
  double microseconds;
  /// What the kernel computes.
  problem::Product oriented;
};

struct Sample {
  std::vector<Timed> kernels = {};
  /// The times of the planner's own choice, if that was measured, and of cuBLAS, if it does the same work.
  std::optional<double> chosen = {}, peer = {};
};

Sample read_sample(const std::string& line, const std::string& times, const Target& target) {
  const problem::Product product = problem::Fields(line).problem().validated().task.product;
  const Steps plan = plan_steps(product, {}, target);
  Sample sample;
  // The times of copies would hide those of the kernels.
  if (plan.steps.size() > 1) return sample;
  std::istringstream words(times);
  std::string name;
  for (double microseconds = 0; words >> name >> microseconds;) {
    if (name == "cuBLAS") {
      if (product.inputs.empty()) sample.peer = microseconds;
      continue;
    }
    if (name == plan.steps.back().config) sample.chosen = microseconds;
    const Request asked = parse_config(name);
    const Config config = read_config(asked.tile).value();
    const int splits = asked.strategy.splits.value_or(1);
    const problem::Product oriented = config.swapped ? problem::transposed(product) : product;
    if (const auto kernel = fit(config, oriented, splits > 1))
      sample.kernels.push_back({*kernel, sizes_of(oriented), splits, microseconds, oriented});
  }
  return sample;
}

std::vector<double> predicted(const Sample& sample, const Costs& costs, const Target& target) {
  std::vector<double> times(sample.kernels.size());
  std::ranges::transform(sample.kernels, times.begin(), [&](const Timed& timed) {
    return CostModel(timed.kernel, timed.oriented, target, costs).cost(timed.sizes, timed.splits).microseconds;
  });
  return times;
}

double fastest(const Sample& sample) {
  return std::ranges::min_element(sample.kernels, {}, &Timed::microseconds)->microseconds;
}

/// The expected logarithm of the regret, and the squared errors of the logarithms of the faster kernels' times.
double loss_of(const Sample& sample, const Costs& costs, const Target& target) {
  const double best = fastest(sample);
  const std::vector<double> times = predicted(sample, costs, target);
  const double least = std::ranges::min(times);
  double regret = 0;
  double chances = 0;
  double errors = 0;
  double weights = 0;
  for (std::size_t i = 0; i < times.size(); ++i) {
    const double slowdown = sample.kernels[i].microseconds / best;
    const double chance = std::pow(least / times[i], 1 / tie);
    const double weight = std::pow(slowdown, -4);
    regret += chance * std::log(slowdown);
    chances += chance;
    errors += weight * std::pow(std::log(times[i] / sample.kernels[i].microseconds), 2);
    weights += weight;
  }
  return std::pow(best / typical_microseconds, time_weight) * (regret / chances + error_weight * errors / weights);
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

/// The geometric mean of some ratios, and their range.
std::string summary_of(const std::vector<double>& ratios) {
  double sum = 0;
  for (const double ratio : ratios) sum += std::log(ratio);
  const auto [least, most] = std::ranges::minmax(ratios);
  return fmt::format("{:.3f} ({:.2f} to {:.2f}, {} products)", std::exp(sum / static_cast<double>(ratios.size())),
                     least, most, ratios.size());
}

/// The time of the kernel that the model picks among all, over that of the fastest.
std::string regret_of(const std::vector<Sample>& samples, const Costs& costs, const Target& target) {
  std::vector<double> regrets;
  for (const Sample& sample : samples) {
    const std::vector<double> times = predicted(sample, costs, target);
    regrets.push_back(sample.kernels[std::ranges::min_element(times) - times.begin()].microseconds / fastest(sample));
  }
  return summary_of(regrets);
}

void report_planner(const std::vector<Sample>& samples) {
  std::vector<double> regrets, speeds;
  for (const Sample& sample : samples) {
    if (sample.chosen) regrets.push_back(*sample.chosen / fastest(sample));
    if (sample.chosen && sample.peer) speeds.push_back(*sample.peer / *sample.chosen);
  }
  if (!speeds.empty())
    fmt::print("  the planner's choice: regret {}, speed over cuBLAS {}\n", summary_of(regrets), summary_of(speeds));
}

void run(const char* path) {
  const Target target = typical_target("sm_90");
  std::array<std::vector<Sample>, 2> halves;
  std::ifstream file(path);
  std::size_t count = 0;
  for (std::string line, times; std::getline(file, line) && std::getline(file, times);) {
    Sample sample = read_sample(line, times, target);
    if (!sample.kernels.empty()) halves[count++ % 2].push_back(std::move(sample));
  }
  if (count < 2) throw std::runtime_error(fmt::format("{} has the times of fewer than two products", path));
  const Costs costs = fitted_to(halves[0], target);
  for (const auto& [name, member] : constants) fmt::print("{} = {:.3g}\n", name, costs.*member);
  for (const auto& [half, samples] : {std::pair("fitted", &halves[0]), {"other", &halves[1]}}) {
    fmt::print("the {} half: regret {} with the present constants, and {} with the new\n", half,
               regret_of(*samples, h100_costs, target), regret_of(*samples, costs, target));
    report_planner(*samples);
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
