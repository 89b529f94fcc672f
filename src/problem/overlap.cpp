#include "problem/overlap.hpp"

#include <algorithm>
#include <cstdlib>
#include <map>
#include <numeric>
#include <span>
#include <vector>

#include "core/arithmetic.hpp"

namespace gemmsmith::problem {
namespace {

using std::int64_t;

/// Asks whether the sum of `step * x`, each x from 0 to its own limit, can land in an interval.
class BoundedSum {
 public:
  void add(int64_t step, int64_t limit) {
    if (step != 0 && limit > 0) limits_[std::abs(step)] += limit;
  }

  bool can_reach(int64_t low, int64_t high) const {
    std::vector<Term> terms;
    int64_t reach = 0;
    int64_t divisor = 0;
    for (const auto& [step, limit] : limits_) {
      divisor = std::gcd(divisor, step);
      terms.push_back({step, limit, reach, divisor});
      reach += step * limit;
    }
    int budget = 1 << 20;
    return search(terms, low, high, budget);
  }

 private:
  struct Term {
    int64_t step;
    int64_t limit;
    /// The most that all smaller terms add up to.
    int64_t smaller_reach;
    /// Of this term's step and all smaller ones.
    int64_t divisor;
  };

  static bool search(std::span<const Term> terms, int64_t low, int64_t high, int& budget) {
    if (high < 0) return false;
    if (low <= 0) return true;
    if (terms.empty()) return false;
    const Term& largest = terms.back();
    if (high / largest.divisor * largest.divisor < low) return false;
    const int64_t least = ceil_div(std::max<int64_t>(low - largest.smaller_reach, 0), largest.step);
    for (int64_t x = least; x <= std::min(largest.limit, high / largest.step); ++x) {
      const int64_t used = x * largest.step;
      --budget;
      if (budget < 0 || search(terms.first(terms.size() - 1), low - used, high - used, budget)) return true;
    }
    return false;
  }

  std::map<int64_t, int64_t> limits_;
};

/// The addresses of a tensor's lowest and highest elements.
struct Extent {
  int64_t lowest;
  int64_t highest;
};

Extent extent_of(const TensorView& tensor) {
  const auto address = static_cast<int64_t>(reinterpret_cast<std::uintptr_t>(tensor.data));
  const int size = size_of(tensor.dtype);
  Extent extent{address, address};
  for (int axis = 0; axis < tensor.shape.size(); ++axis) {
    const int64_t reach = (tensor.shape[axis] - 1) * tensor.strides[axis] * size;
    (reach < 0 ? extent.lowest : extent.highest) += reach;
  }
  return extent;
}

}  // namespace

bool overlap(const TensorView& a, const TensorView& b) {
  if (element_count(a.shape) == 0 || element_count(b.shape) == 0) return false;
  const Extent first = extent_of(a);
  const Extent second = extent_of(b);
  if (first.highest + size_of(a.dtype) <= second.lowest || second.highest + size_of(b.dtype) <= first.lowest) {
    return false;
  }
  // Count up from a's lowest element and down from b's highest, and see whether the two can come within an element.
  BoundedSum sum;
  for (const TensorView* tensor : {&a, &b}) {
    for (int axis = 0; axis < tensor->shape.size(); ++axis) {
      if (tensor->shape[axis] > 1) sum.add(tensor->strides[axis] * size_of(tensor->dtype), tensor->shape[axis] - 1);
    }
  }
  const int64_t gap = second.highest - first.lowest;
  return sum.can_reach(gap - size_of(a.dtype) + 1, gap + size_of(b.dtype) - 1);
}

bool overlaps_itself(const TensorView& tensor) {
  if (element_count(tensor.shape) == 0) return false;
  // Two indices of one element first differ on some axis, by 1 or more. Later axes may differ either way.
  for (int axis = 0; axis < tensor.shape.size(); ++axis) {
    if (tensor.shape[axis] == 1) continue;
    BoundedSum sum;
    sum.add(tensor.strides[axis], tensor.shape[axis] - 2);
    int64_t target = -std::abs(tensor.strides[axis]);
    for (int later = axis + 1; later < tensor.shape.size(); ++later) {
      if (tensor.shape[later] == 1) continue;
      sum.add(tensor.strides[later], 2 * (tensor.shape[later] - 1));
      target += std::abs(tensor.strides[later]) * (tensor.shape[later] - 1);
    }
    if (sum.can_reach(target, target)) return true;
  }
  return false;
}

bool same_elements(const TensorView& input, const TensorView& output) {
  if (input.data != output.data || size_of(input.dtype) != size_of(output.dtype)) return false;
  for (int axis = -std::max(input.shape.size(), output.shape.size()); axis < 0; ++axis) {
    const int64_t ours = -axis <= input.shape.size() ? input.shape[axis] : 1;
    const int64_t theirs = -axis <= output.shape.size() ? output.shape[axis] : 1;
    if (ours != theirs || (ours > 1 && input.strides[axis] != output.strides[axis])) return false;
  }
  return true;
}

}  // namespace gemmsmith::problem
