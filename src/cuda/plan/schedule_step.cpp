#include "cuda/plan/schedule_step.hpp"

#include <algorithm>

#include "core/arithmetic.hpp"

namespace gemmsmith::cuda {

std::optional<Step> schedule_step(Step& multiply, problem::Product& owner, const Target& target) {
  const bool sorts = owner.is_ragged(problem::Groups::Axis::depth);
  if (!sorts && multiply.geometry.takes_tickets == 0) return std::nullopt;
  const device::u32 groups = sorts ? multiply.geometry.groups : 0;
  multiply.schedule =
      owner.reserve(std::int64_t{sizeof(device::Schedule)} + groups * std::int64_t{sizeof(device::Schedule::Group)});

  Step step{
      .purpose = sorts ? "order the groups, longest first" : "reset the count of the tiles that blocks have claimed",
      .config = "schedule",
      .kernel = ScheduleKernel(),
      .product = {},
      .tensors = {},
      .shape = {.threads = ScheduleKernel::threads},
      .geometry = {.order = {}, .groups = groups},
      .clusters = target.sms,
      .schedule = multiply.schedule};
  if (sorts) step.product.groups = owner.groups;
  step.geometry.order.count = std::max<std::int64_t>(ceil_div(groups, ScheduleKernel::threads / device::warp_size), 1);
  return step;
}

}  // namespace gemmsmith::cuda
