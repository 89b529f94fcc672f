#include "cuda/plan/schedule_step.hpp"

#include <algorithm>

#include "core/arithmetic.hpp"

namespace gemmsmith::cuda {

std::optional<Step> schedule_step(Step& multiply, problem::Product& owner, const Target& target) {
  if (!owner.is_ragged(problem::Groups::Axis::depth)) return std::nullopt;
  const device::u32 groups = multiply.geometry.groups;
  multiply.schedule = owner.reserve(groups * std::int64_t{sizeof(device::RankedGroup)});

  Step step{.purpose = "order the groups, longest first",
            .config = "schedule",
            .kernel = ScheduleKernel(),
            .product = {},
            .tensors = {},
            .shape = {.threads = ScheduleKernel::threads},
            .geometry = {.order = {}, .groups = groups},
            .clusters = target.sms,
            .schedule = multiply.schedule};
  step.product.groups = owner.groups;
  step.geometry.order.count = std::max<std::int64_t>(ceil_div(groups, ScheduleKernel::threads / device::warp_size), 1);
  return step;
}

}  // namespace gemmsmith::cuda
