#pragma once

#include <cstdint>

#include "gemmsmith/tensor.hpp"

namespace gemmsmith {

constexpr std::int64_t ceil_div(std::int64_t a, std::int64_t b) { return (a + b - 1) / b; }
constexpr std::int64_t round_up(std::int64_t a, std::int64_t b) { return ceil_div(a, b) * b; }

inline std::int64_t element_count(const Dims& shape) {
  std::int64_t count = 1;
  for (const std::int64_t size : shape) count *= size;
  return count;
}

/// The position of the `index`-th element of `shape`, in row-major order, under `strides`.
inline std::int64_t offset_of(std::int64_t index, const Dims& shape, const Dims& strides) {
  std::int64_t offset = 0;
  for (int axis = shape.size() - 1; axis >= 0; --axis) {
    offset += index % shape[axis] * strides[axis];
    index /= shape[axis];
  }
  return offset;
}

}  // namespace gemmsmith
