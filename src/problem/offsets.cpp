#include "problem/offsets.hpp"

#include "core/fail.hpp"

namespace gemmsmith::problem {

void check_offsets(const Groups& groups, std::span<const std::int64_t> values) {
  const bool of_depth = groups.axis == Groups::Axis::depth;
  const std::string_view name = of_depth ? "k_offsets" : "offsets";
  constexpr std::string_view remedy = "Pass 0 and then the running sum of the groups' sizes.";
  if (values.front() != 0) fail("'{}' starts at {}, but it must start at 0. {}", name, values.front(), remedy);
  for (std::size_t i = 1; i < values.size(); ++i) {
    if (values[i] < values[i - 1]) {
      fail("'{}' falls from {} to {} at index {}, but it must never decrease. {}", name, values[i - 1], values[i], i,
           remedy);
    }
    if (values[i] > groups.extent) {
      fail("'{}' has {} at index {}, but it must not pass {}, which is {}. {}", name, values[i], i,
           of_depth ? "K" : "the number of rows", groups.extent, remedy);
    }
  }
}

void check_group_depths(const Product& product, std::span<const std::int64_t> offsets) {
  if (!product.is_ragged(Groups::Axis::depth) || product.epilogue.acc_type != epilogue::Type::integer) return;
  for (std::size_t group = 0; group + 1 < offsets.size(); ++group) {
    const std::int64_t depth = offsets[group + 1] - offsets[group];
    if (depth <= exact_int8_depth) continue;
    fail(
        "'a' and 'b' are int8 and group {} of 'k_offsets' has {} k, but above {} their sums could overflow int32. "
        "Split the group, and add the results.",
        group, depth, exact_int8_depth);
  }
}

}  // namespace gemmsmith::problem
