// Checks `route`, `sort_by_expert` and `scatter`, and hands them to their back end.

#include "cpu/routing.hpp"

#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "cuda/routing.hpp"
#include "ops/call_checks.hpp"
#include "ops/jobs.hpp"

namespace gemmsmith::ops {
namespace {

using Views = std::vector<TensorView>;

bool is_on_cpu(const TensorView& tensor) { return tensor.device.kind == Device::Kind::cpu; }

void check_steering(const RouteOptions& options, std::int64_t experts, std::int64_t top_k) {
  constexpr int most = device::warp_size;
  if (options.groups.has_value() != options.top_groups.has_value())
    fail("route: only one of 'groups' and 'top_groups' is given, but each needs the other.");
  const int groups = options.groups.value_or(1), top_groups = options.top_groups.value_or(1);
  if (groups < 1 || groups > most || experts % groups != 0)
    fail("route: 'groups' is {}, but must be from 1 to {}, and divide the {} experts.", groups, most, experts);
  if (top_groups < 1 || top_groups > groups || top_groups * (experts / groups) < top_k) {
    fail("route: 'top_groups' is {}, but must be at most 'groups', {}, and hold the {} experts of 'top_k'.", top_groups,
         groups, top_k);
  }
  if (top_k > most) fail("route: 'top_k' is {}, but with 'bias' or 'groups' it must be at most {}.", top_k, most);
}

}  // namespace

Job routing(const TensorView& logits, const Routing& out, const RouteOptions& options) {
  const TensorView* bias = options.bias ? &*options.bias : nullptr;
  const CallChecks::Argument arguments[] = {
      {"'logits'", &logits}, {"'bias'", bias}, {"'ids'", &out.ids}, {"'weights'", &out.weights}};
  const CallChecks checks("route", arguments, 2);
  checks.require_type(logits, {DType::float32, DType::bfloat16, DType::float16});
  checks.require_type(out.ids, {DType::int32});
  checks.require_type(out.weights, {DType::float32});
  const std::int64_t tokens = checks.require_tokens(logits, "the experts");
  checks.require_expert_count(logits, logits.shape[-1]);
  checks.require_tokens(out.ids, "a token's choices");
  const std::int64_t top_k = out.ids.shape[-1];
  if (top_k < 1 || top_k > logits.shape[-1]) {
    fail("route: 'top_k' is {} and 'logits' is {}, but it must be from 1 to the size of that last axis.", top_k,
         to_string(logits.shape));
  }
  checks.require_shape(out.ids, with_last(logits.shape, top_k), "the leading axes of 'logits'");
  checks.require_shape(out.weights, out.ids.shape, "the shape of 'ids'");
  if (bias != nullptr) checks.require_shape(*bias, {logits.shape[-1]}, "a value for each expert");
  const bool is_steered = bias != nullptr || options.groups || options.top_groups;
  if (is_steered) check_steering(options, logits.shape[-1], top_k);
  Job job;
  job.use(&logits).use(&out.ids, true).use(&out.weights, true).use(bias);
  if (tokens == 0) return job;
  job.line = problem::Entry("route")
                 .add("logits", logits)
                 .add("ids", out.ids)
                 .add("weights", out.weights)
                 .add("steered", is_steered ? std::optional(1) : std::nullopt)
                 .line();
  return job.calling([options](const Views& x, std::byte* /*workspace*/, Stream stream) {
    RouteOptions placed = options;
    if (placed.bias) placed.bias = x[3];
    is_on_cpu(x[0]) ? cpu::route(x[0], {x[1], x[2]}, placed) : cuda::route(x[0], {x[1], x[2]}, placed, stream);
  });
}

Job sorting(const TensorView& ids, const SortedSlots& out) {
  const TensorView* slots = out.slots ? &*out.slots : nullptr;
  const CallChecks::Argument arguments[] = {{"'ids'", &ids},
                                            {"'offsets'", &out.offsets},
                                            {"'tokens'", &out.tokens},
                                            {"'slots'", slots},
                                            {"'rows'", &out.rows}};
  const CallChecks checks("sort_by_expert", arguments, 4);
  checks.require_type(ids, {DType::int32, DType::int64});
  const std::int64_t count = checks.require_tokens(ids, "a token's choices") * ids.shape[-1];
  if (count > INT32_MAX) {
    fail("sort_by_expert: 'ids' is {}, but there must be fewer than 2^31 slots. Split the call.", to_string(ids.shape));
  }
  Job job;
  job.use(&ids);
  for (const TensorView* output : {&out.offsets, &out.tokens, slots, &out.rows}) {
    if (output != nullptr) checks.require_type(*output, {DType::int32});
    job.use(output, true);
  }
  const std::int64_t experts = element_count(out.offsets.shape) - 1;
  checks.require_shape(out.offsets, {experts + 1}, "one axis");
  checks.require_expert_count(out.offsets, experts);
  for (const TensorView* by_row : {&out.tokens, slots}) {
    if (by_row != nullptr) checks.require_shape(*by_row, {count}, "an element per slot");
  }
  checks.require_shape(out.rows, ids.shape, "the shape of 'ids'");
  job.line = problem::Entry("sort_by_expert").add("ids", ids).add("offsets", out.offsets).add("rows", out.rows).line();
  const auto run = [has_slots = slots != nullptr](const Views& x, std::byte* workspace, Stream stream) {
    const SortedSlots sorted{x[1], x[2], has_slots ? std::optional(x[3]) : std::nullopt, x[4]};
    is_on_cpu(x[0]) ? cpu::sort_by_expert(x[0], sorted) : cuda::sort_by_expert(x[0], sorted, workspace, stream);
  };
  return job.calling(run, is_on_cpu(ids) ? 0 : cuda::SortGrid(count, experts).workspace_bytes());
}

Job scattering(const problem::Scatter& call) {
  Job job;
  job.use(&call.terms).use(&call.rows).use(call.weights ? &*call.weights : nullptr).use(&call.out, true);
  if (element_count(call.out.shape) == 0) return job;
  job.line = problem::Entry("scatter").add("terms", call.terms).add("out", call.out).line();
  const auto run = [has_weights = call.weights.has_value()](const Views& x, std::byte* workspace, Stream stream) {
    const problem::Scatter placed{x[0], x[1], has_weights ? std::optional(x[2]) : std::nullopt, x[3]};
    is_on_cpu(x[0]) ? cpu::scatter(placed) : cuda::scatter(placed, workspace, stream);
  };
  return job.calling(run, is_on_cpu(call.out) ? 0 : 4 * element_count(call.rows.shape));
}

Job putting(const problem::Put& call) {
  Job job;
  job.use(&call.values).use(&call.columns).use(&call.out, true).line = problem::Entry("put").line();
  return job.calling([](const Views& x, std::byte* /*workspace*/, Stream stream) {
    is_on_cpu(x[0]) ? cpu::put({x[0], x[1], x[2]}) : cuda::put({x[0], x[1], x[2]}, stream);
  });
}

}  // namespace gemmsmith::ops
