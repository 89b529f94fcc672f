#pragma once

// Sizes that remember which axes of a call's leaves they come from.

#include <cstdint>
#include <vector>

#include "core/arithmetic.hpp"
#include "gemmsmith/work.hpp"

namespace gemmsmith::work {

/// Sums and products are for sizes that have not been through `blocks`.
struct Size {
  Size(std::int64_t constant) : value(constant), extent{{{constant}}} {}
  Size(std::int64_t size, Extent::Axis axis) : value(size), extent{{{1, {axis}}}} {}

  /// How many blocks of `length` cover it, times `multiple`.
  Size blocks(std::int64_t length, std::int64_t multiple = 1) const {
    Size result = *this;
    result.value = ceil_div(value, length) * multiple;
    result.extent.divisor *= length;
    result.extent.multiple = multiple;
    return result;
  }

  friend Size operator+(Size a, const Size& b) {
    a.value += b.value;
    a.extent.terms.insert(a.extent.terms.end(), b.extent.terms.begin(), b.extent.terms.end());
    return a;
  }

  friend Size operator*(const Size& a, const Size& b) {
    Size result = a.value * b.value;
    result.extent.terms.clear();
    for (const Extent::Term& left : a.extent.terms) {
      for (Extent::Term term : b.extent.terms) {
        term.factor *= left.factor;
        term.axes.insert(term.axes.end(), left.axes.begin(), left.axes.end());
        result.extent.terms.push_back(term);
      }
    }
    return result;
  }

  std::int64_t value;
  Extent extent;
};

using Sizes = std::vector<Size>;

inline Dims shape_of(const Sizes& sizes) {
  Dims shape;
  for (const Size& size : sizes) shape.push_back(size.value);
  return shape;
}

/// The product of all but the last `skipped`.
inline Size count_of(const Sizes& sizes, int skipped = 0) {
  Size count = 1;
  for (int axis = 0; axis < std::ssize(sizes) - skipped; ++axis) count = count * sizes[axis];
  return count;
}

/// With `last` in place of the last size, if there is one.
inline Sizes with_last(Sizes sizes, const Size& last) {
  if (!sizes.empty()) sizes.back() = last;
  return sizes;
}

}  // namespace gemmsmith::work
