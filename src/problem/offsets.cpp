#include "problem/offsets.hpp"

#include "core/fail.hpp"

namespace gemmsmith::problem {

device::OffsetRules rules_for(const Groups& groups, bool has_int32_sums) {
  const bool of_depth = groups.axis == Groups::Axis::depth;
  const std::int64_t longest = of_depth && has_int32_sums ? exact_int8_depth : groups.extent;
  return {static_cast<device::u32>(groups.extent), static_cast<device::u32>(longest), of_depth};
}

std::string describe(const device::BadOffset& bad) {
  using Rule = device::BadOffset::Rule;
  const std::string_view name = bad.of_depth ? "k_offsets" : "offsets";
  constexpr std::string_view remedy = "Pass 0 and then the running sum of the groups' sizes.";
  if (bad.rule == Rule::starts_at_zero)
    return fmt::format("'{}' starts at {}, but it must start at 0. {}", name, bad.value, remedy);
  if (bad.rule == Rule::never_falls) {
    return fmt::format("'{}' falls from {} to {} at index {}, but it must never decrease. {}", name, bad.bound,
                       bad.value, bad.index, remedy);
  }
  if (bad.rule == Rule::stays_inside) {
    return fmt::format("'{}' has {} at index {}, but it must not pass {}, which is {}. {}", name, bad.value, bad.index,
                       bad.of_depth ? "K" : "the number of rows", bad.bound, remedy);
  }
  return fmt::format(
      "'a' and 'b' are int8 and group {} of 'k_offsets' has {} k, but above {} their sums could overflow int32. "
      "Split the group, and add the results.",
      bad.index - 1, bad.value - bad.bound, exact_int8_depth);
}

void check_offsets(const device::OffsetRules& rules, std::span<const std::int64_t> values) {
  for (device::u32 i = 0; i < values.size(); ++i) {
    const device::BadOffset bad = rules.check(i, i > 0 ? values[i - 1] : 0, values[i]);
    if (bad.rule != device::BadOffset::Rule::none) fail("{}", describe(bad));
  }
}

}  // namespace gemmsmith::problem
