#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "core/arithmetic.hpp"

namespace gemmsmith::cpu {

/// Memory for 32-bit elements, aligned to a cache line. It only grows, so a thread that keeps one soon stops
/// allocating.
class Scratch {
 public:
  /// Room for `count` elements. What an earlier call returned is no longer valid.
  float* reserve(std::int64_t count) {
    const auto needed = static_cast<std::size_t>(ceil_div(count, line_elements));
    if (lines_.size() < needed) lines_ = std::vector<Line>(needed);
    return reinterpret_cast<float*>(lines_.data());
  }

  /// A stride for rows of `count` elements: an odd number of cache lines, which spreads a column over all cache sets.
  static constexpr std::int64_t stride_for(std::int64_t count) {
    return (ceil_div(count, line_elements) | 1) * line_elements;
  }

 private:
  static constexpr int line_elements = 16;
  struct alignas(64) Line {
    std::byte bytes[line_elements * sizeof(float)];
  };
  std::vector<Line> lines_;
};

}  // namespace gemmsmith::cpu
