#pragma once

// The table of reducers: the ways in which many values become one. Text, both back ends and gradients read it.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>
#include <string_view>

namespace gemmsmith::epilogue {

/// Its state is one float32. Partial results are combined in a fixed order, and at last with `start` or an initial
/// value.
struct Reducer {
  std::string_view name;
  /// The primitive that makes a term of each value, if any.
  std::string_view term;
  /// The primitive that combines two states, and the same in float64 for the CPU.
  std::string_view combine;
  double (*combine_on_cpu)(double, double);
  float identity;
  /// The result for no values.
  float start;
  /// What each term gets of the result's gradient: all of it, an even share if it is the result, or its softmax.
  enum class Share : std::uint8_t { all, ties, softmax };
  Share share = Share::all;
  /// Whether text that names no axis means the last one, and not all of them.
  bool is_by_row = false;
  /// Whether the result is the first index at which the fold's result lies. That takes passes of its own.
  bool gives_index = false;

  /// Whether its derivative does not depend on the values.
  constexpr bool is_linear() const { return share == Share::all; }
};

/// The maximum of anything and NaN is NaN.
constexpr double greater_of(double total, double value) { return value < total || total != total ? total : value; }

/// log(exp(a) + exp(b)), which never overflows.
inline double log_add_exp(double a, double b) {
  return greater_of(a, b) + std::log1p(a == b ? 1 : std::exp(-std::abs(a - b)));
}

inline constexpr float lowest = -std::numeric_limits<float>::infinity();
inline constexpr Reducer reducers[] = {
    {"sum", "", "+", [](double total, double value) { return total + value; }, 0, 0},
    {"amax", "", "maximum", greater_of, lowest, lowest, Reducer::Share::ties},
    {"absmax", "abs", "maximum", greater_of, lowest, 0, Reducer::Share::ties},
    {"logsumexp", "", "logaddexp", log_add_exp, lowest, lowest, Reducer::Share::softmax, true},
    {"argmax", "", "maximum", greater_of, lowest, lowest, Reducer::Share::ties, true, true},
};

/// Null if there is none.
constexpr const Reducer* find_reducer(std::string_view name) {
  const auto* found = std::ranges::find(reducers, name, &Reducer::name);
  return found == std::end(reducers) ? nullptr : found;
}

/// The first one that combines in the same way. Ports have that one, so that such reducers share kernels.
constexpr const Reducer* fold_of(const Reducer& reducer) {
  return std::ranges::find(reducers, reducer.combine, &Reducer::combine);
}

}  // namespace gemmsmith::epilogue
