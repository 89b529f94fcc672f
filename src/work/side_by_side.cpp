#include "work/side_by_side.hpp"

#include <algorithm>

#include "problem/overlap.hpp"

namespace gemmsmith::work {
namespace {

bool depend(std::span<const Step> first, std::span<const Step> second) {
  const auto conflict = [](const ops::Job::Use& one, const ops::Job::Use& other) {
    return (one.is_written || other.is_written) && one.tensor.data != nullptr &&
           root_of(one.tensor.data) == root_of(other.tensor.data) && problem::overlap(one.tensor, other.tensor);
  };
  return std::ranges::any_of(first, [&](const Step& step) {
    return std::ranges::any_of(second, [&](const Step& other) {
      return std::ranges::find_first_of(step.job.tensors, other.job.tensors, conflict) != step.job.tensors.end();
    });
  });
}

}  // namespace

void Builder::side_by_side(int count, const std::function<void(int)>& strand) {
  const std::size_t first = steps.size();
  std::vector<std::size_t> starts = {first};
  bool is_free = true;
  for (int index = 0; index < count; ++index) {
    strand(index);
    const std::span<const Step> all = steps;
    is_free = is_free && !depend(all.subspan(first, starts.back() - first), all.subspan(starts.back()));
    starts.push_back(steps.size());
  }
  if (!is_free) return;

  std::vector<std::vector<Step>> rounds;
  for (int index = 0; index < count; ++index) {
    const auto own = std::span<const Step>(steps).subspan(starts[index], starts[index + 1] - starts[index]);
    for (std::size_t round = 0; const Company& company : companies_of(own)) {
      if (round == rounds.size()) rounds.emplace_back();
      std::ranges::copy(company.steps, std::back_inserter(rounds[round++]));
    }
  }
  steps.erase(steps.begin() + static_cast<std::ptrdiff_t>(first), steps.end());
  for (std::vector<Step>& round : rounds) {
    const auto is_other = [](const Step& step) { return !std::holds_alternative<ProductCall>(step.call); };
    for (Step& product : std::ranges::stable_partition(round, is_other)) product.company = steps.size() + 1;
    std::ranges::move(round, std::back_inserter(steps));
  }
}

std::string Company::line() const {
  std::string text = steps.front().job.line;
  for (const Step& step : steps.subspan(1)) text.append(problem::side_by_side_mark).append(step.job.line);
  return text;
}

std::vector<ops::Job> Company::jobs() const {
  std::vector<ops::Job> all(steps.size());
  std::ranges::transform(steps, all.begin(), &Step::job);
  return all;
}

std::vector<Company> companies_of(std::span<const Step> steps) {
  std::vector<Company> companies;
  while (!steps.empty()) {
    std::size_t count = 1;
    while (count < std::min(steps.size(), problem::most_side_by_side) && steps[0].company != 0 &&
           steps[count].company == steps[0].company)
      ++count;
    companies.push_back({steps.first(count)});
    steps = steps.subspan(count);
  }
  return companies;
}

}  // namespace gemmsmith::work
