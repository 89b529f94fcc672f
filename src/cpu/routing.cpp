#include "cpu/routing.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>
#include <utility>
#include <vector>

#include "core/arithmetic.hpp"
#include "core/number_formats.hpp"
#include "cpu/block.hpp"
#include "cpu/thread_pool.hpp"
#include "cuda/device/routing/parameters.hpp"
#include "gemmsmith/system.hpp"

namespace gemmsmith::cpu {
namespace {

/// The `index`-th element, in row-major order.
template <class Element>
Element& element(const TensorView& tensor, std::int64_t index) {
  return static_cast<Element*>(tensor.data)[offset_of(index, tensor.shape, tensor.strides)];
}

void read_logits(const TensorView& logits, std::int64_t token, std::vector<float>& values) {
  const auto read = [&]<class Stored>(float (*convert)(Stored)) {
    const Stored* first = &element<Stored>(logits, token * std::ssize(values));
    for (std::int64_t e = 0; e < std::ssize(values); ++e) values[e] = convert(first[e * logits.strides[-1]]);
  };
  if (logits.dtype == DType::float32) return read(+[](float value) { return value; });
  read(logits.dtype == DType::bfloat16 ? from_bfloat16 : from_float16);
}

void choose(const std::vector<float>& logits, std::int64_t top_k, std::vector<int>& order) {
  std::iota(order.begin(), order.end(), 0);
  std::partial_sort(order.begin(), order.begin() + top_k, order.end(), [&](int a, int b) {
    if (std::isnan(logits[a]) != std::isnan(logits[b])) return std::isnan(logits[a]);
    return logits[a] > logits[b] || (!(logits[a] < logits[b]) && a < b);
  });
}

float sigmoid_of(float logit) { return static_cast<float>(1 / (1 + std::exp(-static_cast<double>(logit)))); }

/// The same by scores, and within the best groups.
void choose_steered(const std::vector<float>& logits, const RouteOptions& options, std::vector<int>& order) {
  const float greatest = std::ranges::max(logits);
  const double total = std::accumulate(logits.begin(), logits.end(), 0.0,
                                       [&](double sum, float logit) { return sum + std::exp(logit - greatest); });
  std::vector<float> scores = logits;
  for (std::int64_t expert = 0; float& score : scores) {
    if (options.sigmoid) score = sigmoid_of(score);
    if (options.softmax == Softmax::before) score = static_cast<float>(std::exp(score - greatest) / total);
    if (options.bias) score += element<float>(*options.bias, expert++);
  }
  choose(scores, std::ssize(scores), order);
  if (!options.groups) return;
  const int size = static_cast<int>(scores.size()) / *options.groups;
  std::vector<float> sums(*options.groups);
  std::vector<int> counts(sums.size()), groups(sums.size());
  for (const int expert : order) sums[expert / size] += counts[expert / size]++ < 2 ? scores[expert] : 0;
  choose(sums, options.top_groups.value(), groups);
  groups.resize(options.top_groups.value());
  std::ranges::stable_partition(order, [&](int expert) { return std::ranges::count(groups, expert / size) != 0; });
}

void write_choices(const std::vector<float>& logits, const std::vector<int>& order, std::int64_t token,
                   const Routing& out, const RouteOptions& options) {
  const std::int64_t top_k = out.ids.shape[-1];
  const bool of_chosen = options.renormalize || options.softmax == Softmax::after;
  const std::span summed(order.begin(), of_chosen ? order.begin() + top_k : order.end());
  float greatest = logits[order[0]];
  for (const int expert : summed) greatest = std::max(greatest, logits[expert]);
  const auto term = [&](int expert) {
    if (options.sigmoid) return sigmoid_of(logits[expert]);
    return options.softmax == Softmax::none ? logits[expert] : std::exp(logits[expert] - greatest);
  };
  double divisor = 1;
  if (of_chosen || options.softmax == Softmax::before) {
    divisor =
        std::accumulate(summed.begin(), summed.end(), options.sigmoid ? double{device::least_sum_of_sigmoids} : 0.0,
                        [&](double sum, int expert) { return sum + term(expert); });
  }
  for (std::int64_t j = 0; j < top_k; ++j) {
    element<std::int32_t>(out.ids, token * top_k + j) = order[j];
    element<float>(out.weights, token * top_k + j) = static_cast<float>(term(order[j]) / divisor) * options.scale;
  }
}

}  // namespace

void route(const TensorView& logits, const Routing& out, const RouteOptions& options) {
  constexpr std::int64_t logits_per_task = 1 << 14;
  const std::int64_t experts = logits.shape[-1];
  const std::int64_t tokens = element_count(logits.shape) / experts;
  const std::int64_t per_task = ceil_div(logits_per_task, experts);
  parallel_for(ceil_div(tokens, per_task), get_num_threads(), [&](std::int64_t task) {
    std::vector<float> values(experts);
    std::vector<int> order(experts);
    for (std::int64_t token = task * per_task; token < std::min(tokens, (task + 1) * per_task); ++token) {
      read_logits(logits, token, values);
      options.bias || options.groups ? choose_steered(values, options, order)
                                     : choose(values, out.ids.shape[-1], order);
      write_choices(values, order, token, out, options);
    }
  });
}

void sort_by_expert(const TensorView& ids, const SortedSlots& out) {
  // Skipped slots sort as one more expert.
  const std::int64_t experts = out.offsets.shape[0] - 1;
  std::vector<std::int64_t> expert_of(element_count(ids.shape));
  std::vector<std::int32_t> next_row(experts + 1);
  for (std::int64_t slot = 0; slot < std::ssize(expert_of); ++slot) {
    const std::int64_t id =
        ids.dtype == DType::int64 ? element<std::int64_t>(ids, slot) : element<std::int32_t>(ids, slot);
    expert_of[slot] = id >= 0 && id < experts ? id : experts;
    ++next_row[expert_of[slot]];
  }
  std::exclusive_scan(next_row.begin(), next_row.end(), next_row.begin(), 0);
  for (std::int64_t e = 0; e <= experts; ++e) element<std::int32_t>(out.offsets, e) = next_row[e];
  for (std::int32_t slot = 0; slot < std::ssize(expert_of); ++slot) {
    const std::int32_t row = next_row[expert_of[slot]]++;
    const bool is_live = expert_of[slot] < experts;
    element<std::int32_t>(out.rows, slot) = is_live ? row : -1;
    element<std::int32_t>(out.tokens, row) = is_live ? static_cast<std::int32_t>(slot / ids.shape[-1]) : -1;
    if (out.slots) element<std::int32_t>(*out.slots, row) = is_live ? slot : -1;
  }
}

void scatter(const problem::Scatter& job) {
  const auto block = [](const TensorView& x) {
    return Block{static_cast<std::byte*>(x.data), x.dtype, x.shape[0], x.shape[1], x.strides[0], x.strides[1]};
  };
  const Block terms = block(job.terms), indices = block(job.rows), out = block(job.out);
  // Each row's slots, as a list in rising order.
  std::vector<std::int32_t> heads(out.rows, -1), next(indices.rows * indices.columns);
  for (std::int64_t slot = std::ssize(next) - 1; slot >= 0; --slot) {
    const std::int64_t row = indices.integer_at(slot / indices.columns, slot % indices.columns);
    if (row >= 0 && row < out.rows) next[slot] = std::exchange(heads[row], slot);
  }
  const std::int64_t rows_per_task = ceil_div(std::int64_t{1} << 16, out.columns);
  parallel_for(ceil_div(out.rows, rows_per_task), get_num_threads(), [&](std::int64_t task) {
    std::vector<float> values(out.columns), sums;
    const Range rows = Range{0, out.rows}.piece(task * rows_per_task, rows_per_task), columns{0, out.columns};
    for (std::int64_t row = rows.first; row < rows.end(); ++row) {
      sums.assign(out.columns, 0);
      for (std::int32_t slot = heads[row]; slot >= 0; slot = next[slot]) {
        const float weight = job.weights ? element<float>(*job.weights, slot) : 1;
        load_real(terms.part({slot / indices.columns, 1}, columns), values.data(), out.columns);
        for (std::int64_t column = 0; column < out.columns; ++column) sums[column] += weight * values[column];
      }
      store(out.part({row, 1}, columns), sums.data(), out.columns);
    }
  });
}

void put(const problem::Put& job) {
  for (std::int64_t row = 0; row < job.out.shape[0]; ++row) {
    if (const auto column = element<std::int32_t>(job.columns, row); column >= 0 && column < job.out.shape[1])
      element<std::uint16_t>(job.out, row * job.out.shape[1] + column) = element<std::uint16_t>(job.values, row);
  }
}

}  // namespace gemmsmith::cpu
