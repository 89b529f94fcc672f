#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "core/views.hpp"
#include "ops/call_checks.hpp"
#include "ops/jobs.hpp"
#include "problem/operands.hpp"
#include "problem/tensor_checks.hpp"

namespace gemmsmith::ops {
namespace {

/// In the order of their slots.
using Combined = std::array<CallChecks::Argument, 4>;

void check_combined(const Combined& named) {
  const CallChecks checks("combine", named, 1);
  const TensorView &y_rows = *named[0].tensor, &rows = *named[1].tensor, &out = *named[3].tensor;
  checks.require_type(y_rows, {DType::bfloat16, DType::float16, DType::float32});
  if (y_rows.shape.size() != 2)
    fail("combine: 'y_rows' is {}, but it must be (R, N), with a row per slot. Reshape it.", to_string(y_rows.shape));
  checks.require_type(rows, {DType::int32, DType::int64});
  checks.require_tokens(rows, "a token's slots");
  if (const TensorView* weights = named[2].tensor) {
    checks.require_type(*weights, {DType::bfloat16, DType::float16, DType::float32, DType::float64});
    checks.require_shape(*weights, rows.shape, "the shape of 'rows'");
  }
  checks.require_type(out, {DType::bfloat16, DType::float16, DType::float32});
  problem::check_output("combine", "'out'", out, with_last(rows.shape, y_rows.shape[1]));
}

}  // namespace

std::optional<Job> combining(const TensorView& y_rows, const TensorView& rows, const std::optional<TensorView>& weights,
                             const TensorView& out, const Options& options, const std::optional<TensorView>& residual,
                             std::int64_t token_stride) {
  const Combined named{
      {{"'y_rows'", &y_rows}, {"'rows'", &rows}, {"'weights'", weights ? &*weights : nullptr}, {"'out'", &out}}};
  check_combined(named);
  Job job;
  job.use(&y_rows).use(&rows).use(named[2].tensor).use(&out, true).use(residual ? &*residual : nullptr);
  if (residual && residual->shape != out.shape) fail("combine: 'residual' must have the shape of 'out'.");
  if (element_count(out.shape) == 0) return job;
  std::array<std::optional<problem::Matrix>, 5> matrices;
  for (const auto& [slot, tensor, is_written] : job.tensors) {
    const std::optional<TensorView> view = reshaped(tensor, as_rows(tensor.shape));
    if (!view) return std::nullopt;
    matrices[slot] = problem::matrix_of(*view, slot, problem::Shapes().axes_of(*view), {});
  }
  problem::Entry entry("combine");
  entry.add("y_rows", y_rows).add("rows", rows).add("weights", weights).add("out", out).add("max_sms", options.max_sms);
  entry.add("residual", residual);
  if (token_stride != 0) entry.add("token_stride", matrices[0].value().term_stride = token_stride);
  const problem::Product product = problem::row_sum_product({}, {matrices[0].value(), matrices[1].value(), matrices[2]},
                                                            matrices[3].value(), {}, matrices[4]);
  return job.being({product, options}, entry);
}

}  // namespace gemmsmith::ops
